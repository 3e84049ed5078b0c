/** The actions that land a task's work: check, release and merge. */

import * as vscode from "vscode";

import type { Daemon } from "../core/daemon.ts";
import type { Verdict } from "../core/records.ts";
import { count, quoted, visible, visibleLines } from "../core/text.ts";
import type { Documents } from "../views/documents.ts";
import { inform, withProgress } from "../views/messages.ts";

const MERGES = [
  { title: "Merge", how: "merge", check: false, done: "Merged" },
  { title: "Check and Merge", how: "merge", check: true, done: "Merged" },
  { title: "Squash", how: "squash", check: false, done: "Squashed" },
];

function branchOf(ref: string | undefined): string {
  return (ref ?? "HEAD").replace(/^refs\/heads\//, "");
}

export class LandingActions {
  constructor(
    private readonly daemon: Daemon,
    private readonly documents: Documents,
    private readonly send: (name: string, prompt: string) => Promise<void>,
  ) {}

  async check(name: string): Promise<void> {
    const verdict = await withProgress(
      `Checking ${name}…`,
      this.daemon.call("CheckTask", name, [], this.daemon.options()),
    );
    if (verdict.prompt) await this.showFailure(name, verdict.summary, verdict.prompt);
    else void inform(verdict.summary);
  }

  /** Show the held changes at a path. The release is of exactly these: the daemon refuses it if they have changed. */
  async release(name: string, path = "."): Promise<void> {
    const [patch, held, token] = await this.daemon.call("ShowRelease", name, [path]);
    const reasons = Object.entries(held).map(([one, why]) => visible(`# ${one}: ${why}`));
    const action = async () => {
      await withProgress(`Releasing changes of ${name}…`, this.daemon.call("Release", name, token));
      void inform(`Released what was shown of ${name}.`);
    };
    await this.documents.show(`${name} held`, "patch", [...reasons, "", visibleLines(patch)].join("\n"), [
      { title: "Release These Changes", action },
    ]);
  }

  async merge(name: string): Promise<void> {
    const preview = await withProgress(
      `Trying the merge of ${name}…`,
      this.daemon.call("PreviewMerge", name, this.daemon.options()),
    );
    if (preview.prompt) return this.showFailure(name, preview.summary, preview.prompt);
    const choice = await this.confirm(name, preview);
    if (!choice) return;
    const merging = this.daemon.call("MergeTask", name, choice.how, this.daemon.options({ check: choice.check }));
    const { into, files, notices } = await withProgress(`Merging ${name}…`, merging);
    void inform(
      [`${choice.done} ${name} into ${branchOf(into)}: ${count(files, "file")} changed.`, ...notices].join(" "),
    );
  }

  private async confirm(name: string, preview: Verdict): Promise<(typeof MERGES)[number] | undefined> {
    const task = await this.daemon.call("GetTask", name);
    const check = task.check?.commit === task.tip ? task.check : undefined;
    const facts = [
      `${count(task.files_changed, "file")}, into ${task.repository}`,
      check ? `Its check has ${check.passed ? "passed" : "failed"}.` : "It has not been checked.",
      task.held_count && `Held, and not merged: ${count(task.held_count, "file")}.`,
      task.flagged_count && `Flagged for your review: ${count(task.flagged_count, "file")}.`,
      task.state === "running" && "What it has not committed stays out.",
    ];
    const detail = facts.flatMap((fact) => (fact ? [visible(fact)] : [])).join("\n");
    return vscode.window.showInformationMessage(
      visible(`Merge ${name} into ${branchOf(preview.into)}?`),
      { modal: true, detail },
      ...MERGES,
    );
  }

  /** Show a failed check or a conflict, with the prompt that would tell the agent of it. */
  private async showFailure(name: string, summary: string, prompt: string): Promise<void> {
    const action = async () => {
      await this.daemon.call("SyncTask", name, this.daemon.options()); // so that it has the branch to rebase onto
      await this.send(name, prompt);
    };
    const choices = this.daemon.tasks.get(name)?.agent_mode ? [{ title: "Send This to the Agent", action }] : [];
    await this.documents.show(`${name} failed`, "text", `${visible(summary)}\n\n${quoted(prompt)}\n`, choices);
  }
}
