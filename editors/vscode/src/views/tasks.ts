/** The list of tasks, and their count in the status bar. A row is a task's name. */

import * as vscode from "vscode";

import type { Daemon } from "../core/daemon.ts";
import type { Task } from "../core/records.ts";
import { visible, withoutLinks } from "../core/text.ts";
import { detailsOf, statusOf, summaryOf, WAITING } from "../core/wording.ts";
import { icon, ListView, WARNING_COLOR } from "./list.ts";

const ICONS: Record<string, vscode.ThemeIcon> = {
  [WAITING]: icon("bell-dot", WARNING_COLOR),
  asking: icon("question", WARNING_COLOR),
  idle: icon("comment"),
  working: icon("sync~spin"),
  starting: icon("sync~spin"),
  exporting: icon("sync~spin"),
  running: icon("play"),
  finished: icon("pass"),
  stopped: icon("debug-stop"),
  merged: icon("git-merge"),
};

function newestFirst(one: Task, other: Task): number {
  return other.created.localeCompare(one.created) || one.name.localeCompare(other.name);
}

export class TasksView implements vscode.Disposable {
  private readonly list: ListView<string>;
  private readonly bar = vscode.window.createStatusBarItem(vscode.StatusBarAlignment.Left);

  constructor(private readonly daemon: Daemon) {
    this.list = new ListView(
      "agentguard.tasks",
      () => this.tasks().map(({ name }) => name),
      (name) => this.item(name),
    );
    this.bar.command = "agentguard.tasks.focus";
    daemon.on("change", () => this.refresh());
    this.refresh();
  }

  /** Ask the user for a task. */
  async pick(): Promise<string | undefined> {
    if (this.daemon.problem) throw new Error(this.daemon.problem);
    if (!this.daemon.tasks.size) throw new Error("there is no task. Fix: run agentguard: Start a Task.");
    const items = this.tasks().map((task) => ({ label: task.name, description: this.status(task) }));
    return (await vscode.window.showQuickPick(items, { placeHolder: "Which task?" }))?.label;
  }

  dispose(): void {
    this.list.dispose();
    this.bar.dispose();
  }

  private tasks(): Task[] {
    return [...this.daemon.tasks.values()].toSorted(newestFirst);
  }

  private status(task: Task): string {
    return statusOf(task, this.daemon.approvals.values());
  }

  private item(name: string): vscode.TreeItem {
    const task = this.daemon.tasks.get(name);
    if (!task) return { id: name, label: visible(name) };
    const status = this.status(task);
    const isRunning = task.state === "running";
    const traits = [
      isRunning ? "running" : "ended",
      isRunning && task.terminal && "terminal",
      task.agent_mode && "agent",
      task.held_count && "held",
    ];
    return {
      id: name,
      label: visible(name),
      description: summaryOf(task, status),
      tooltip: detailsOf(task),
      accessibilityInformation: { label: `${name}, ${summaryOf(task, status)}` },
      iconPath: ICONS[status] ?? icon("error", "list.errorForeground"),
      contextValue: traits.filter(Boolean).join(" "),
      command: { title: "Show Changes", command: "agentguard.review", arguments: [name] },
    };
  }

  private refresh(): void {
    const { problem } = this.daemon;
    const running = this.tasks().filter((task) => task.state === "running");
    const waiting = running.filter((task) => [WAITING, "asking"].includes(this.status(task))).length;
    this.list.view.message = withoutLinks(problem ?? "");
    void vscode.commands.executeCommand("setContext", "agentguard.connected", !problem);
    this.list.refresh();
    this.bar.text = problem
      ? "$(shield) no daemon"
      : `$(shield) ${running.length} running${waiting ? `, ${waiting} ${WAITING}` : ""}`;
    this.bar.tooltip = problem ?? "agentguard's tasks";
    this.bar.backgroundColor = waiting ? new vscode.ThemeColor("statusBarItem.warningBackground") : undefined;
    this.bar.show();
  }
}
