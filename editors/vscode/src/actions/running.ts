/** The actions on a task's run: start, prompt, attach, stop and remove. */

import { dirname } from "node:path";

import * as vscode from "vscode";

import type { Daemon } from "../core/daemon.ts";
import { visibleLines, withoutIcons } from "../core/text.ts";
import type { Documents } from "../views/documents.ts";
import { inform, warn, withProgress } from "../views/messages.ts";

const DELIVERIES: Record<string, string> = {
  sent: "has the prompt",
  queued: "gets the prompt when it is next idle",
  resumed: "goes on with the prompt",
};

interface Command {
  label: string;
  argv: string[];
  options: Record<string, string>;
}

/** Return the commands of the user's own settings. A workspace's are never read. */
function ownCommands(): string[][] {
  const value = vscode.workspace.getConfiguration("agentguard").inspect<unknown>("commands")?.globalValue ?? [];
  if (
    Array.isArray(value) &&
    value.every((argv) => Array.isArray(argv) && argv.length && argv.every((word) => typeof word === "string"))
  ) {
    return value as string[][];
  }
  throw new Error('agentguard.commands is not a list of commands. Fix: write it as [["claude", "--model", "opus"]].');
}

/** Return a terminal's `env` that unsets each variable of the settings. A remote window ignores `strictEnv`. */
function withoutConfiguredVariables(): Record<string, null> {
  const scopes = [undefined, ...(vscode.workspace.workspaceFolders ?? [])];
  const tables = scopes.map((scope) =>
    vscode.workspace.getConfiguration("terminal.integrated.env", scope).get("linux"),
  );
  return Object.fromEntries(tables.flatMap((table) => Object.keys(table ?? {}).map((name) => [name, null])));
}

async function pickFolder(): Promise<string | undefined> {
  const folders = vscode.workspace.workspaceFolders ?? [];
  if (!folders.length) throw new Error("no folder is open. Fix: open a git repository.");
  if (!vscode.workspace.isTrusted)
    throw new Error("a start runs git in this folder, which you do not trust. Fix: run Manage Workspace Trust.");
  return (folders.length === 1 ? folders[0] : await vscode.window.showWorkspaceFolderPick())?.uri.fsPath;
}

export class RunActions {
  /** Prompts that were not delivered, by task. That of a start is under the empty name. */
  private readonly drafts = new Map<string, string>();
  private readonly terminals = new Map<string, vscode.Terminal>();

  constructor(
    private readonly daemon: Daemon,
    private readonly documents: Documents,
  ) {}

  /** Start an agent with a prompt, and return the task's name. */
  async start(): Promise<string | undefined> {
    const cwd = await pickFolder();
    const command = cwd && (await this.pickCommand());
    if (!cwd || !command) return undefined;
    const prompt = await this.askForPrompt(
      "",
      "Start a Task",
      "What is the agent to do? With no prompt, its terminal opens.",
    );
    if (prompt === undefined) return undefined;
    const name = await withProgress(
      "Starting a task…",
      this.daemon.call("StartTask", cwd, command.argv, this.daemon.options(command.options)),
    );
    this.drafts.delete("");
    if (prompt) {
      // The daemon types it when the agent is ready, so no agent can take it for a flag or a subcommand.
      this.drafts.set(name, prompt);
      await this.daemon.call("SendPrompt", name, prompt, this.daemon.options());
      this.drafts.delete(name);
    } else {
      await this.attach(name);
    }
    const { notices } = await this.daemon.call("GetTask", name);
    if (notices.length) void warn(`${name}: ${notices.join(" ")}`);
    return name;
  }

  async prompt(name: string): Promise<void> {
    const text = await this.askForPrompt(name, `Send a Prompt to ${name}`, "An agent that has ended is resumed.");
    if (!text) return;
    await this.send(name, text);
    this.drafts.delete(name);
  }

  async send(name: string, text: string): Promise<void> {
    const delivery = await withProgress(
      `Sending to ${name}…`,
      this.daemon.call("SendPrompt", name, text, this.daemon.options()),
    );
    void inform(`${name} ${DELIVERIES[delivery] ?? delivery}.`);
  }

  /** Open a terminal on the task. The daemon names the program, and neither a shell nor a terminal setting has a say. */
  async attach(name: string): Promise<void> {
    let terminal = this.terminals.get(name);
    if (!terminal || terminal.exitStatus) {
      const { command, data_dir } = await this.daemon.call("GetStatus");
      const [shellPath = "", ...words] = command;
      const env = {
        ...withoutConfiguredVariables(),
        ...this.daemon.env,
        XDG_DATA_HOME: dirname(data_dir),
        TERM: "xterm-256color",
      };
      const look = { name, iconPath: new vscode.ThemeIcon("shield"), isTransient: true };
      terminal = vscode.window.createTerminal({
        ...look,
        shellPath,
        shellArgs: [...words, "attach", name],
        cwd: "/",
        env,
        strictEnv: true,
      });
      this.terminals.set(name, terminal);
    }
    terminal.show();
  }

  async showLog(name: string): Promise<void> {
    await this.documents.show(`${name} log`, "text", visibleLines(await this.daemon.call("GetTranscript", name)));
  }

  async stop(name: string): Promise<void> {
    await withProgress(`Stopping ${name}…`, this.daemon.call("StopTask", name));
  }

  /** Remove a task. The daemon refuses if that would lose work. */
  async remove(name: string): Promise<void> {
    const detail = "Its worktree and its conversation are deleted.";
    if (await vscode.window.showWarningMessage(`Remove ${name}?`, { modal: true, detail }, "Remove")) {
      await withProgress(`Removing ${name}…`, this.daemon.call("RemoveTask", name, false));
    }
  }

  private async pickCommand(): Promise<Command | undefined> {
    const agents = await this.daemon.call("ListAgents", this.daemon.options());
    const commands: Command[] = [
      ...ownCommands().map((argv) => ({ label: withoutIcons(argv.join(" ")), argv, options: {} })),
      ...agents.map(({ profile, command }): Command => ({
        label: profile,
        argv: [command],
        options: profile === command ? {} : { profile },
      })),
    ];
    if (!commands.length)
      throw new Error(
        "no agent is on the editor's PATH. Fix: install one, or name it in the setting agentguard.commands.",
      );
    return vscode.window.showQuickPick(commands, {
      title: "Start a Task",
      placeHolder: "Which agent?",
      ignoreFocusOut: true,
    });
  }

  private async askForPrompt(key: string, title: string, prompt: string): Promise<string | undefined> {
    const text = await vscode.window.showInputBox({
      title,
      prompt,
      value: this.drafts.get(key) ?? "",
      ignoreFocusOut: true,
    });
    if (text !== undefined) this.drafts.set(key, text);
    return text?.trim();
  }
}
