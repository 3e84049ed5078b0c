/** Notifications. All go through here, so that no text becomes a link. */

import * as vscode from "vscode";

import { messageOf } from "../core/daemon.ts";
import { withoutLinks } from "../core/text.ts";

function oneLine(text: string): string {
  return withoutLinks(text.replaceAll("\n", " "));
}

export function inform<T extends string>(text: string, ...buttons: T[]): Thenable<T | undefined> {
  return vscode.window.showInformationMessage(oneLine(text), ...buttons);
}

export function warn<T extends string>(text: string, ...buttons: T[]): Thenable<T | undefined> {
  return vscode.window.showWarningMessage(oneLine(text), ...buttons);
}

/** Do something that the user asked for, and show why if it fails. */
export async function reporting(action: () => unknown): Promise<void> {
  try {
    await action();
  } catch (error) {
    void vscode.window.showErrorMessage(oneLine(`agentguard: ${messageOf(error)}`));
  }
}

export function withProgress<T>(title: string, work: Promise<T>): Thenable<T> {
  return vscode.window.withProgress(
    { location: vscode.ProgressLocation.Notification, title: oneLine(title) },
    () => work,
  );
}
