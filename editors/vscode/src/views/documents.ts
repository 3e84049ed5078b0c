/**
 * Read-only documents that exist only in memory. None is a file, and each one's name ends in a word in parentheses,
 * so that no language server takes it for a file of its own and fetches or runs what it names.
 */

import { createHash, randomUUID } from "node:crypto";

import * as vscode from "vscode";

import type { LineComment } from "../core/comments.ts";
import type { FileChange } from "../core/patch.ts";
import { visible } from "../core/text.ts";
import { reporting } from "./messages.ts";

export const CHANGE_SCHEME = "agentguard-change";
const TEXT_SCHEME = "agentguard-text";
const QUESTION_SCHEME = "agentguard-question";
const GONE = "This is from before the window was reloaded. Open it again from the agentguard view.\n";

export type Place = Pick<LineComment, "task" | "path" | "side">;

/** What the user can do about a document, having read it. */
export interface Choice {
  title: string;
  action: () => Promise<unknown>;
}

export function placeOf(uri: vscode.Uri): Place {
  const query = new URLSearchParams(uri.query);
  return {
    task: query.get("task") ?? "",
    path: Buffer.from(query.get("path") ?? "", "hex").toString(),
    side: query.get("side") === "before" ? "before" : "after",
  };
}

export class Documents implements vscode.TextDocumentContentProvider, vscode.CodeLensProvider {
  private readonly texts = new Map<string, string>();
  private readonly choices = new Map<string, Choice[]>();
  private readonly changed = new vscode.EventEmitter<vscode.Uri>();
  readonly onDidChange = this.changed.event;

  register(): vscode.Disposable[] {
    return [
      ...[CHANGE_SCHEME, TEXT_SCHEME, QUESTION_SCHEME].map((scheme) =>
        vscode.workspace.registerTextDocumentContentProvider(scheme, this),
      ),
      vscode.languages.registerCodeLensProvider({ scheme: QUESTION_SCHEME }, this),
      vscode.commands.registerCommand("agentguard.choose", (uri: vscode.Uri, index?: unknown) =>
        reporting(() => this.choose(uri, index)),
      ),
    ];
  }

  provideTextDocumentContent(uri: vscode.Uri): string {
    return this.texts.get(uri.toString()) ?? GONE;
  }

  provideCodeLenses({ uri }: vscode.TextDocument): vscode.CodeLens[] {
    return (this.choices.get(uri.toString()) ?? []).map(
      ({ title }, index) =>
        new vscode.CodeLens(new vscode.Range(0, 0, 0, 0), {
          title,
          command: "agentguard.choose",
          arguments: [uri, index],
        }),
    );
  }

  /** Open a file's change in the diff view. A side's address has its hash, so a comment stays on the lines that it is about. */
  async showChange(task: string, file: FileChange): Promise<void> {
    const [before, after] = (["before", "after"] as const).map((side) => {
      const isEmpty = side === "after" && !file.before.length && !file.after.length;
      const text = isEmpty ? visible(`No lines to show: ${file.facts.join(", ")}.`) : file[side].join("\n");
      const hash = createHash("sha256").update(text).digest("hex");
      const query = new URLSearchParams({ task, path: Buffer.from(file.path).toString("hex"), side, hash }).toString();
      return this.add(
        vscode.Uri.from({ scheme: CHANGE_SCHEME, path: `/${task}/${visible(file.path)} (${side})`, query }),
        text,
      );
    });
    const title = `${visible(file.path)} (${file.held === undefined ? task : `${task}, held`})`;
    await vscode.commands.executeCommand("vscode.diff", before, after, title);
  }

  /** Open a text, with its choices above the first line, where the text cannot imitate them. */
  async show(name: string, kind: "text" | "patch", text: string, choices: Choice[] = []): Promise<void> {
    const scheme = choices.length ? QUESTION_SCHEME : TEXT_SCHEME;
    const uri = this.add(vscode.Uri.from({ scheme, path: `/${name} (${kind})`, query: randomUUID() }), text);
    this.choices.set(uri.toString(), choices);
    await vscode.window.showTextDocument(uri);
  }

  private add(uri: vscode.Uri, text: string): vscode.Uri {
    this.texts.set(uri.toString(), text);
    this.changed.fire(uri); // a tab from before a reload may have the same address
    return uri;
  }

  private async choose(uri: vscode.Uri, index: unknown): Promise<void> {
    const choices = this.choices.get(uri.toString());
    if (!choices) throw new Error(GONE);
    const items = choices.map((one) => ({ ...one, label: one.title }));
    const choice = typeof index === "number" ? choices[index] : await vscode.window.showQuickPick(items);
    if (!choice) return;
    await choice.action();
    const tabs = vscode.window.tabGroups.all.flatMap((group) => group.tabs);
    await vscode.window.tabGroups.close(
      tabs.filter(({ input }) => input instanceof vscode.TabInputText && input.uri.query === uri.query),
    );
    this.choices.delete(uri.toString());
    this.texts.delete(uri.toString());
  }
}
