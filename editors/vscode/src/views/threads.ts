/** Line comments in the diff view. They are stored with the window's state until they are sent. */

import * as vscode from "vscode";

import { promptOf, quoteOf, type LineComment } from "../core/comments.ts";
import { CHANGE_SCHEME, placeOf } from "./documents.ts";

const STORAGE_KEY = "comments.1";

interface StoredComment extends LineComment {
  uri: string;
}

export class CommentThreads implements vscode.Disposable {
  private readonly controller = vscode.comments.createCommentController("agentguard", "agentguard");
  private readonly threads = new Map<vscode.CommentThread, StoredComment>();

  constructor(private readonly storage: vscode.Memento) {
    this.controller.options = { prompt: "Comment for the agent", placeHolder: "What should the agent change here?" };
    this.controller.commentingRangeProvider = {
      provideCommentingRanges: ({ uri, lineCount }) =>
        uri.scheme === CHANGE_SCHEME ? [new vscode.Range(0, 0, lineCount - 1, 0)] : [],
    };
    for (const comment of storage.get<StoredComment[]>(STORAGE_KEY, [])) {
      const range = new vscode.Range(comment.first - 1, 0, comment.last - 1, 0);
      this.fill(this.controller.createCommentThread(vscode.Uri.parse(comment.uri), range, []), comment);
    }
  }

  /** Keep what the user has typed, and return the name of its task. */
  async add({ thread, text }: vscode.CommentReply): Promise<string> {
    const document = await vscode.workspace.openTextDocument(thread.uri);
    const [first, last] = [(thread.range?.start.line ?? 0) + 1, (thread.range?.end.line ?? 0) + 1];
    const quote = quoteOf(
      document
        .getText()
        .split("\n")
        .slice(first - 1, last),
    );
    const place = placeOf(thread.uri);
    this.fill(thread, { ...place, uri: thread.uri.toString(), first, last, quote, text });
    await this.store();
    return place.task;
  }

  async remove(...threads: vscode.CommentThread[]): Promise<void> {
    for (const thread of threads) {
      this.threads.delete(thread);
      thread.dispose();
    }
    await this.store();
  }

  /** Give a task's comments to `deliver` as one prompt. They stay if that fails. */
  async send(task: string, deliver: (prompt: string) => Promise<void>): Promise<void> {
    const own = [...this.threads].filter(([, comment]) => comment.task === task);
    if (!own.length)
      throw new Error(`there is no comment for ${task}. Fix: open one of its changes, and press + beside a line.`);
    await deliver(promptOf(own.map(([, comment]) => comment)));
    await this.remove(...own.map(([thread]) => thread));
  }

  /** Drop the comments of tasks that are gone, since a later task may have the same name. */
  async keepOnly(tasks: ReadonlyMap<string, unknown>): Promise<void> {
    const gone = [...this.threads].filter(([, comment]) => !tasks.has(comment.task));
    if (gone.length) await this.remove(...gone.map(([thread]) => thread));
  }

  dispose(): void {
    this.controller.dispose();
  }

  private fill(thread: vscode.CommentThread, comment: StoredComment): void {
    thread.comments = [{ body: comment.text, mode: vscode.CommentMode.Preview, author: { name: "You" } }];
    thread.label = `Not yet sent to ${comment.task}`;
    thread.canReply = false;
    thread.collapsibleState = vscode.CommentThreadCollapsibleState.Expanded;
    this.threads.set(thread, comment);
  }

  private store(): Thenable<void> {
    return this.storage.update(STORAGE_KEY, [...this.threads.values()]);
  }
}
