/** Open approvals, as a list and as notifications. A row is an approval's id. */

import type * as vscode from "vscode";

import { kindOf, type Daemon } from "../core/daemon.ts";
import type { Approval } from "../core/records.ts";
import { count } from "../core/text.ts";
import { answersTo, notificationOf, questionOf, requestOf, type Answer } from "../core/wording.ts";
import type { Documents } from "./documents.ts";
import { icon, ListView, WARNING_COLOR } from "./list.ts";
import { inform, reporting, warn } from "./messages.ts";

const MAX_NOTIFIED = 3; // open questions of one task
const REVIEW = "Review";
const CLOSED = "That question has been answered or withdrawn.";

/** Return the key of an approval's notification. All of a task's held files share one. */
function topicOf(approval: Approval): string {
  return approval.kind === "release" ? `held:${approval.task}` : approval.id;
}

export class ApprovalsView implements vscode.Disposable {
  private readonly list: ListView<string>;
  /** The task of each topic that has had its notification. */
  private readonly notified = new Map<string, string>();

  constructor(
    private readonly daemon: Daemon,
    private readonly documents: Documents,
    private readonly showChanges: (task: string) => Promise<void>,
  ) {
    this.list = new ListView(
      "agentguard.approvals",
      () => this.approvals().map(({ id }) => id),
      (id) => this.item(id),
    );
    daemon.on("change", () => this.refresh());
  }

  /** Show the whole question, with all its answers. */
  async open(id: string): Promise<void> {
    const approval = this.daemon.approvals.get(id);
    if (!approval) return void inform(CLOSED);
    const choices = answersTo(approval).map((answer) => ({
      title: answer.title,
      action: () => this.answer(id, answer),
    }));
    await this.documents.show(`${approval.task} asks`, "text", questionOf(approval), choices);
  }

  dispose(): void {
    this.list.dispose();
  }

  private approvals(): Approval[] {
    return [...this.daemon.approvals.values()].toSorted((one, other) => Number(other.waiting) - Number(one.waiting));
  }

  private item(id: string): vscode.TreeItem {
    const approval = this.daemon.approvals.get(id);
    if (!approval) return { id, label: id };
    return {
      id,
      label: approval.task,
      description: requestOf(approval),
      iconPath: icon(approval.kind === "release" ? "lock" : "bell-dot", approval.waiting ? WARNING_COLOR : undefined),
      command: { title: REVIEW, command: "agentguard.openApproval", arguments: [id] },
    };
  }

  private refresh(): void {
    const approvals = this.approvals();
    this.list.view.badge = { value: approvals.length, tooltip: count(approvals.length, "open approval") };
    this.list.refresh();
    if (this.daemon.problem) return; // the next daemon may have the same questions
    const topics = new Set(approvals.map(topicOf));
    for (const topic of this.notified.keys()) if (!topics.has(topic)) this.notified.delete(topic);
    for (const approval of approvals) {
      const shown = [...this.notified.values()].filter((task) => task === approval.task).length;
      if (this.notified.has(topicOf(approval)) || shown >= MAX_NOTIFIED) continue;
      this.notified.set(topicOf(approval), approval.task);
      void reporting(() => this.notify(approval));
    }
  }

  private async notify(approval: Approval): Promise<void> {
    const { text, answers } = notificationOf(approval);
    const pressed = await warn(text, ...answers.map(({ title }) => title), REVIEW);
    const answer = answers.find(({ title }) => title === pressed);
    if (answer) await this.answer(approval.id, answer);
    else if (pressed) await (approval.kind === "release" ? this.showChanges(approval.task) : this.open(approval.id));
  }

  private async answer(id: string, { scope }: Answer): Promise<void> {
    try {
      await this.daemon.call("Resolve", id, scope !== undefined, scope ?? "");
    } catch (error) {
      if (kindOf(error) !== "NoSuchApproval") throw error;
      void inform(CLOSED);
    }
  }
}
