/** What the views and notifications say about tasks and approvals. */

import type { Approval, Task } from "./records.ts";
import { count, quoted, shortened, visible, withoutLinks } from "./text.ts";

// A yes must cover only what was shown, and a notification cuts long text.
const MAX_NOTIFIED_CHARACTERS = 200;
const MAX_LISTED = 5;
const MAX_QUOTED_CHARACTERS = 600;

const WANTS: Record<string, string> = {
  host: "connect to",
  request: "send",
  push: "push to",
  command: "run",
  budget: "spend more:",
  release: "release",
};
const ENDINGS: Record<string, string> = {
  stop: "stopped",
  timeout: "timed out",
  limit: "over limit",
  crash: "cut short",
};
const SCOPES: Record<string, string> = { once: "Allow", task: "Allow for This Task", always: "Always Allow" };

/** An answer to an approval. Without a scope it is a no. */
export interface Answer {
  title: string;
  scope?: string;
}

export const WAITING = "waiting for you";

/** Return what a task is doing, in the words of `agentguard ls`. */
export function statusOf(task: Task, approvals: Iterable<Approval>): string {
  if (task.state === "running") {
    return [...approvals].some((one) => one.task === task.name && one.waiting) ? WAITING : (task.activity ?? "running");
  }
  if (task.state !== "finished") return task.state;
  if (task.merged) return "merged";
  return ENDINGS[task.ended_by ?? ""] ?? (task.exit_code ? `exited ${task.exit_code}` : "finished");
}

function dollars(amount: number): string {
  return amount > 0 && amount < 0.005 ? "<$0.01" : `$${amount.toFixed(2)}`;
}

export function costOf(task: Task): string {
  if (task.cost === undefined) return task.tokens.input + task.tokens.output ? "no price" : "";
  if (task.budget !== undefined) return `${dollars(task.cost)} of ${dollars(task.budget)}`;
  return task.cost ? dollars(task.cost) : "";
}

/** Return the line beside a task's name. The title comes last, since a narrow view cuts the end. */
export function summaryOf(task: Task, status: string): string {
  const isChecked = task.check && task.check.commit === task.tip;
  const parts = [
    status,
    costOf(task),
    task.held_count && `${task.held_count} held`,
    task.queued && `${task.queued} queued`,
    isChecked && (task.check?.passed ? "check passed" : "check failed"),
    Object.keys(task.conflicts).length && "conflicts",
    task.alerts.length && count(task.alerts.length, "alert"),
    task.title && visible(task.title),
  ];
  return parts.filter(Boolean).join(" · ");
}

export function detailsOf(task: Task): string {
  const facts = [
    task.title,
    shortened(task.command.join(" "), MAX_QUOTED_CHARACTERS),
    task.repository,
    task.branch && `${task.branch}: ${count(task.files_changed, "file")} changed`,
    task.error,
    ...[
      Object.entries(task.conflicts).map(
        ([other, paths]) => `Conflicts with ${other} in ${count(paths.length, "file")}`,
      ),
      task.alerts.map((one) => `Alert: ${one.kind}: ${one.subject}`),
      task.refused.map((one) => `Refused: ${one.host}: ${one.reason}`),
      task.left_out.map((one) => `Left out: ${one.what}: ${one.why} ${one.fix ?? ""}`),
    ].flatMap((lines) =>
      lines.length > MAX_LISTED ? [...lines.slice(0, MAX_LISTED), `More: agentguard show ${task.name}`] : lines,
    ),
  ];
  const said = task.activity === "asking" ? task.question : task.last_message;
  const lines = facts.flatMap((fact) => (fact ? [visible(fact)] : []));
  return [...lines, ...(said ? [quoted(shortened(said, MAX_QUOTED_CHARACTERS))] : [])].join("\n");
}

export function answersTo(approval: Approval): Answer[] {
  const title = (scope: string) => (approval.kind === "release" ? "Release" : (SCOPES[scope] ?? scope));
  return [...approval.scopes.map((scope) => ({ title: title(scope), scope })), { title: "Deny" }];
}

export function requestOf(approval: Approval): string {
  return `${WANTS[approval.kind] ?? `go on (${approval.kind}):`} ${visible(approval.subject)}`;
}

/** Return a notification for an approval. It offers a yes only if it shows the whole question. */
export function notificationOf(approval: Approval): { text: string; answers: Answer[] } {
  const { task, kind, subject, detail, why } = approval;
  if (kind === "release") return { text: withoutLinks(`${task} has changes that are held.`), answers: [] };
  if (detail || visible(subject).length > MAX_NOTIFIED_CHARACTERS) {
    const text = `${task} asks to ${shortened(requestOf(approval), MAX_NOTIFIED_CHARACTERS)}. There is more to read.`;
    return { text: withoutLinks(text), answers: [{ title: "Deny" }] };
  }
  // For any other kind, the scope `task` would cover more than the subject says.
  const offered = [undefined, "once", ...(kind === "host" ? ["task"] : [])];
  const answers = answersTo(approval).filter(({ scope }) => offered.includes(scope));
  return { text: withoutLinks(`${task} asks to ${requestOf(approval)}. ${why}`), answers };
}

/** Return the whole question. What a wider scope covers comes before anything long that the task has written. */
export function questionOf(approval: Approval): string {
  const lines = [
    visible(`${approval.task} asks to ${WANTS[approval.kind] ?? approval.kind}`),
    quoted(approval.subject),
    "",
    visible(approval.why),
    ...(approval.covers && approval.scopes.length > 1 ? [visible(`For this task, or always: ${approval.covers}`)] : []),
    ...(approval.detail ? ["", quoted(approval.detail)] : []),
  ];
  return `${lines.join("\n")}\n`;
}
