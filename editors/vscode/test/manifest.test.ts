import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { test } from "node:test";

import manifest from "../package.json" with { type: "json" };
import { SIGNATURES } from "../src/core/daemon.ts";

const files = readdirSync("src", { recursive: true, encoding: "utf8" }).filter((name) => name.endsWith(".ts"));
const source = files.map((name) => readFileSync(`src/${name}`, "utf8")).join("\n");

test("each method has the signature of the daemon's interface", () => {
  const xml = readFileSync("../../systemd/org.agentguard.Daemon1.xml", "utf8");
  for (const [member, signature] of Object.entries(SIGNATURES)) {
    const method = new RegExp(`<method name="${member}">(.*?)</method>`, "s").exec(xml)?.[1];
    assert.ok(method, member);
    assert.equal([...method.matchAll(/type="(\S+)" direction="in"/g)].map((found) => found[1]).join(""), signature);
  }
});

test("each command of a menu is declared, and each declared one is registered", () => {
  const declared = manifest.contributes.commands.map(({ command }) => command);
  const registered = [...source.matchAll(/(review)?[cC]ommand\("(?:agentguard\.)?(\w+)"/g)].map(
    ([, review, id]) => `agentguard.${review ? "changes." : ""}${id}`,
  );
  for (const { command } of Object.values(manifest.contributes.menus).flat())
    assert.ok(declared.includes(command), command);
  for (const command of declared) assert.ok(registered.includes(command), command);
});

test("a workspace can set none of the settings", () => {
  for (const setting of Object.values(manifest.contributes.configuration.properties))
    assert.equal(setting.scope, "machine");
});

test("nothing opens a folder or a file, renders markup or types into a shell", () => {
  assert.doesNotMatch(source, /openFolder|updateWorkspaceFolders|Uri\.file|OpenTask|MarkdownString|Webview|sendText/);
});
