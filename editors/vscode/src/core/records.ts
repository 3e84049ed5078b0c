/** What the daemon sends, with the keys that the extension reads. D-Bus leaves a null value's key out. */

export type Reasons = Record<string, string>;

export interface Task {
  name: string;
  repository: string;
  command: string[];
  state: string;
  created: string;
  title?: string;
  agent_mode?: string;
  activity?: string;
  question?: string;
  last_message?: string;
  exit_code?: number;
  ended_by?: string;
  error?: string;
  terminal: boolean;
  queued: number;
  cost?: number;
  budget?: number;
  tokens: { input: number; output: number };
  branch?: string;
  tip?: string;
  files_changed: number;
  held_count: number;
  flagged_count: number;
  merged: boolean;
  check?: { passed: boolean; commit: string };
  conflicts: Record<string, string[]>;
  notices: string[];
  left_out: { what: string; why: string; fix?: string }[];
  alerts: { kind: string; subject: string }[];
  refused: { host: string; reason: string }[];
}

export interface Approval {
  id: string;
  task: string;
  kind: string;
  subject: string;
  detail?: string;
  why: string;
  scopes: string[];
  covers?: string;
  waiting: boolean;
}

export interface Status {
  data_dir: string;
  command: string[];
}

export interface Agent {
  profile: string;
  command: string;
}

export interface ReviewNotes {
  held: Reasons;
  flagged: Reasons;
  left: string[];
}

/** The outcome of a check or of a trial merge. `prompt` is there if it failed. */
export interface Verdict {
  summary: string;
  prompt?: string;
  into?: string;
  output?: string;
}

export interface MergeOutcome {
  into?: string;
  files: number;
  notices: string[];
}
