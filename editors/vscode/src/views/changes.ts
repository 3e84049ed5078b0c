/** The changed files of one task, held files first. */

import { posix } from "node:path";

import * as vscode from "vscode";

import { kindOf, messageOf, type Daemon } from "../core/daemon.ts";
import { OMITTED, reviewOf, type FileChange } from "../core/patch.ts";
import type { ReviewNotes, Task } from "../core/records.ts";
import { visible, withoutLinks } from "../core/text.ts";
import { icon, ListView, WARNING_COLOR } from "./list.ts";

const WHOLE_FILES = 100_000_000; // lines of context
const FEW_LINES = 3;

export interface ChangeRow {
  task: string;
  file: FileChange;
}

/** Return a value that changes when a task's diff may have. */
function versionOf(task: Task): string {
  return JSON.stringify([task.created, task.state, task.tip, task.held_count, task.activity === "idle"]);
}

function itemOf(row: ChangeRow): vscode.TreeItem {
  const { path, facts, added, removed, held, flagged } = row.file;
  const mark = held !== undefined ? "held" : flagged !== undefined ? "flagged" : "";
  const directory = path.includes("/") && posix.dirname(path);
  const size = [added && `+${added}`, removed && `−${removed}`].filter(Boolean).join(" ");
  return {
    label: visible(posix.basename(path)),
    description: visible([mark, directory, size, ...facts].filter(Boolean).join(" · ")),
    tooltip: [path, ...facts, ...(mark ? [`${mark}: ${held ?? flagged}`] : [])].map(visible).join("\n"),
    iconPath: mark ? icon(mark === "held" ? "lock" : "warning", WARNING_COLOR) : icon("diff"),
    contextValue: mark,
    command: { title: "Open Change", command: "agentguard.openChange", arguments: [row] },
  };
}

export class ChangesView implements vscode.Disposable {
  /** The task that is shown. */
  task: string | undefined;
  private version = "";
  private rows: ChangeRow[] = [];
  private isLoading = false;
  private readonly list = new ListView("agentguard.changes", () => this.rows, itemOf);

  constructor(private readonly daemon: Daemon) {
    daemon.on("change", () => void this.update());
    this.list.view.onDidChangeVisibility(() => void this.update());
  }

  /** Show a task's changes as they are now. */
  async show(task: string): Promise<void> {
    if (task !== this.task) this.display(task, [], "Reading the changes…");
    this.version = "";
    if (!this.list.view.visible) await vscode.commands.executeCommand("agentguard.changes.focus");
    await this.update();
  }

  dispose(): void {
    this.list.dispose();
  }

  private display(task: string | undefined, files: FileChange[], message: string): void {
    this.task = task;
    this.rows = task ? files.map((file) => ({ task, file })) : [];
    this.list.view.description = task ?? "";
    this.list.view.message = withoutLinks(message.replaceAll("\n", " "));
    void vscode.commands.executeCommand("setContext", "agentguard.reviewing", task !== undefined);
    this.list.refresh();
  }

  /** Read the diff if it is out of date and can be seen. One request is open at a time, however fast the task changes. */
  private async update(): Promise<void> {
    if (!this.task || this.isLoading || this.daemon.problem) return;
    const task = this.daemon.tasks.get(this.task);
    if (!task) return this.display(undefined, [], "");
    if (!this.list.view.visible || versionOf(task) === this.version || ["starting", "exporting"].includes(task.state))
      return;
    this.version = versionOf(task);
    this.isLoading = true;
    try {
      const [files, message] = await vscode.window.withProgress({ location: { viewId: "agentguard.changes" } }, () =>
        this.read(task.name),
      );
      if (task.name === this.task) this.display(task.name, files, message);
    } catch (error) {
      if (task.name === this.task) this.display(task.name, [], messageOf(error));
      if (kindOf(error) === "NoReply") this.version = "";
    }
    this.isLoading = false;
    await this.update();
  }

  private async read(name: string): Promise<[FileChange[], string]> {
    const remarks: string[] = [];
    const [patch, notes] = await this.daemon
      .call("GetReview", name, WHOLE_FILES)
      .catch((error: unknown): Promise<[string, ReviewNotes]> => {
        if (kindOf(error) !== "TooLarge") throw error;
        remarks.push(`The files are too large to show whole, so ${OMITTED} stands for unchanged lines.`);
        return this.daemon.call("GetReview", name, FEW_LINES);
      });
    const files = reviewOf(patch, notes);
    if (!files.length) remarks.push("No changes.");
    if (notes.left.length) remarks.push(`Left in the worktree: ${notes.left.join("; ")}`);
    return [files, remarks.join(" ")];
  }
}
