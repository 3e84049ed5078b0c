/** Turns git's patch into the two sides of each file, for the editor's diff view. */

import type { Reasons, ReviewNotes } from "./records.ts";
import { visible } from "./text.ts";

/** Stands for a line that the patch does not have, so that the others keep their numbers. */
export const OMITTED = "⋯";
const MAX_OMITTED_LINES = 2_000_000; // in one patch

export interface FileChange {
  path: string;
  /** What the lines do not show: `new`, `deleted`, `binary`, a rename, a mode. */
  facts: string[];
  before: string[];
  after: string[];
  added: number;
  removed: number;
  held?: string;
  flagged?: string;
}

const ESCAPES: Record<string, string> = { a: "\x07", b: "\b", t: "\t", n: "\n", v: "\v", f: "\f", r: "\r" };
const MODES: Record<string, string> = { "100755": "executable", "120000": "symbolic link", "160000": "submodule" };

/** Decode UTF-8, and spell any other byte as the daemon does in a path. */
function decoded(bytes: Buffer): string {
  let text = "";
  for (let at = 0; at < bytes.length;) {
    const character = String.fromCodePoint(bytes.toString("utf8", at, at + 4).codePointAt(0) ?? 0);
    const encoded = Buffer.from(character);
    const isValid = encoded.equals(bytes.subarray(at, at + encoded.length));
    text += isValid ? character : `\\udc${bytes.toString("hex", at, at + 1)}`;
    at += isValid ? encoded.length : 1;
  }
  return text;
}

function unquoted(name: string): string {
  if (!name.startsWith('"')) return name;
  const raw = Buffer.from(name.slice(1, -1)).toString("latin1");
  const unescaped = raw.replace(/\\([0-7]{3}|.)/g, (_, code: string) =>
    code.length === 3 ? String.fromCharCode(parseInt(code, 8)) : (ESCAPES[code] ?? code),
  );
  return decoded(Buffer.from(unescaped, "latin1"));
}

function readHeader(file: FileChange, line: string): void {
  const [, word, value = ""] =
    /^(rename from|rename to|new file mode|deleted file mode|new mode|index \S+|Binary files) (.*)$/s.exec(line) ?? [];
  const kind = MODES[value];
  if (word === "rename to") file.path = unquoted(value);
  else if (word === "rename from") file.facts.push(`renamed from ${unquoted(value)}`);
  else if (word === "new file mode") file.facts.push(kind ? `new ${kind}` : "new");
  else if (word === "deleted file mode") file.facts.push("deleted");
  else if (word === "new mode") file.facts.push(`now ${kind ?? "not executable"}`);
  else if (word === "Binary files") file.facts.push("binary");
  else if (word && kind && kind !== "executable") file.facts.push(kind);
}

/** Spell out hidden characters. Carriage returns are left out only where every line of both sides ends in one. */
function makeVisible(file: FileChange): void {
  const isCrlf = [file.before, file.after].every((lines) =>
    lines.every((line, at) => line.endsWith("\r") || line === OMITTED || (at > 0 && at === lines.length - 1)),
  );
  const shown = (line: string) => visible(isCrlf ? line.replace(/\r$/, "") : line);
  file.before = file.before.map(shown);
  file.after = file.after.map(shown);
}

export function parsePatch(patch: string): FileChange[] {
  const files: FileChange[] = [];
  let inHunks = false;
  let sign = "";
  let omitted = 0;
  for (const line of patch.split("\n")) {
    const file = files.at(-1);
    if (line.startsWith("diff --git ")) {
      // Unless the file is renamed, which a later line tells, the two names have the same length.
      const names = line.slice("diff --git ".length);
      const path = unquoted(names.slice((names.length + 1) / 2)).slice("b/".length);
      files.push({ path, facts: [], before: [], after: [], added: 0, removed: 0 });
      inHunks = false;
    } else if (!file) {
      continue;
    } else if (line.startsWith("@@ ")) {
      const [, start, length] = /^@@ -(\d+)(?:,(\d+))? /.exec(line) ?? [];
      const gap = Number(start) - (length === "0" ? 0 : 1) - file.before.length;
      if ((omitted += gap) > MAX_OMITTED_LINES)
        throw new Error("The changed files are too long to show. Fix: agentguard diff");
      for (let left = gap; left > 0; left--) for (const side of [file.before, file.after]) side.push(OMITTED);
      inHunks = true;
    } else if (!inHunks) {
      readHeader(file, line);
    } else if (line.startsWith("\\")) {
      if (sign !== " ") (sign === "+" ? file.after : file.before).push("\\ No newline at end of file");
    } else if (line) {
      sign = line.charAt(0);
      if (sign === "+") file.added++;
      else file.before.push(line.slice(1));
      if (sign === "-") file.removed++;
      else file.after.push(line.slice(1));
    }
  }
  files.forEach(makeVisible);
  return files;
}

/** Return the reason for a path. A long list names directories, with a slash at the end, and `./` for all. */
function reasonFor(path: string, reasons: Reasons): string | undefined {
  const directories = [...path.matchAll(/\//g)].map((slash) => path.slice(0, slash.index + 1)).toReversed();
  const key = [path, ...directories, "./"].find((one) => Object.hasOwn(reasons, one));
  return key === undefined ? undefined : reasons[key];
}

function rank(file: FileChange): number {
  return file.held !== undefined ? 0 : file.flagged !== undefined ? 1 : 2;
}

/** Return a task's changed files: the held, then the flagged, then the rest. */
export function reviewOf(patch: string, notes: ReviewNotes): FileChange[] {
  const files = parsePatch(patch);
  for (const file of files) {
    const source = file.facts.find((fact) => fact.startsWith("renamed from "))?.slice("renamed from ".length);
    for (const list of ["held", "flagged"] as const) {
      const reason = reasonFor(file.path, notes[list]) ?? (source && reasonFor(source, notes[list]));
      if (reason !== undefined) file[list] = reason;
    }
  }
  return files.toSorted((one, other) => rank(one) - rank(other));
}
