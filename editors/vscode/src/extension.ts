/** Builds the views, and gives each command of package.json its action. */

import * as vscode from "vscode";

import { LandingActions } from "./actions/landing.ts";
import { RunActions } from "./actions/running.ts";
import { Daemon } from "./core/daemon.ts";
import { ApprovalsView } from "./views/approvals.ts";
import { ChangesView, type ChangeRow } from "./views/changes.ts";
import { Documents, placeOf } from "./views/documents.ts";
import { reporting } from "./views/messages.ts";
import { TasksView } from "./views/tasks.ts";
import { CommentThreads } from "./views/threads.ts";

function command<Argument>(id: string, action: (argument: Argument) => unknown): vscode.Disposable {
  return vscode.commands.registerCommand(`agentguard.${id}`, (argument: Argument) => reporting(() => action(argument)));
}

export function activate(context: vscode.ExtensionContext): void {
  const daemon = new Daemon(process.env);
  const documents = new Documents();
  const tasks = new TasksView(daemon);
  const changes = new ChangesView(daemon);
  const approvals = new ApprovalsView(daemon, documents, (name) => changes.show(name));
  const threads = new CommentThreads(context.workspaceState);
  const running = new RunActions(daemon, documents);
  const landing = new LandingActions(daemon, documents, (name, prompt) => running.send(name, prompt));
  const sendComments = (name: string) => threads.send(name, (prompt) => running.send(name, prompt));

  /** Register a command for the task of a row, or else for one that the user picks. */
  function taskCommand(id: string, action: (name: string) => unknown): vscode.Disposable {
    return command(id, async (row: unknown) => {
      const name = typeof row === "string" ? row : await tasks.pick();
      if (name) await action(name);
    });
  }

  /** Register a command for the task whose changes are shown. */
  function reviewCommand(id: string, action: (name: string) => unknown): vscode.Disposable {
    return command(`changes.${id}`, () => changes.task && action(changes.task));
  }

  context.subscriptions.push(
    daemon,
    tasks,
    changes,
    approvals,
    threads,
    ...documents.register(),
    command("connect", () => daemon.connect()),
    command("start", async () => {
      const name = await running.start();
      if (name) await changes.show(name);
    }),
    taskCommand("attach", (name) => running.attach(name)),
    taskCommand("prompt", (name) => running.prompt(name)),
    taskCommand("log", (name) => running.showLog(name)),
    taskCommand("stop", (name) => running.stop(name)),
    taskCommand("remove", (name) => running.remove(name)),
    taskCommand("review", (name) => changes.show(name)),
    taskCommand("sendComments", sendComments),
    taskCommand("check", (name) => landing.check(name)),
    taskCommand("release", (name) => landing.release(name)),
    taskCommand("merge", (name) => landing.merge(name)),
    reviewCommand("reload", (name) => changes.show(name)),
    reviewCommand("sendComments", sendComments),
    reviewCommand("check", (name) => landing.check(name)),
    reviewCommand("merge", (name) => landing.merge(name)),
    command("openApproval", (id: string) => approvals.open(id)),
    command("openChange", (row: ChangeRow) => documents.showChange(row.task, row.file)),
    command("releaseFile", (row: ChangeRow) => landing.release(row.task, row.file.path)),
    command("addComment", (reply: vscode.CommentReply) => threads.add(reply)),
    command("addCommentAndSend", async (reply: vscode.CommentReply) => sendComments(await threads.add(reply))),
    command("sendThreads", (thread: vscode.CommentThread) => sendComments(placeOf(thread.uri).task)),
    command("deleteComment", (thread: vscode.CommentThread) => threads.remove(thread)),
  );
  daemon.on("change", () => {
    if (!daemon.problem) void threads.keepOnly(daemon.tasks);
  });
  void daemon.connect();
}
