#!/usr/bin/env node
// Writes the client's tarball, and that of the platform package which holds the binary.
//
//   clients/node/pack BINARY OUT
"use strict";

const { execFileSync } = require("node:child_process");
const fs = require("node:fs");
const { tmpdir } = require("node:os");
const { join, resolve } = require("node:path");

const ROOT = resolve(__dirname, "../..");
const PROCESSORS = new Map([
  [62, "x64"],
  [183, "arm64"],
]);
const PT_INTERP = 3;

/**
 * The fields that keep npm from installing a binary where it cannot run.
 * @param {string} binary
 */
function platformOf(binary) {
  const elf = fs.readFileSync(binary);
  const cpu = elf.toString("latin1", 0, 6) === "\x7fELF\x02\x01" && PROCESSORS.get(elf.readUInt16LE(18));
  if (!cpu) throw new Error(`${binary} is not a Linux program for x64 or arm64`);
  const platform = { os: ["linux"], cpu: [cpu] };
  for (let index = 0; index < elf.readUInt16LE(56); index++) {
    const header = Number(elf.readBigUInt64LE(32)) + index * elf.readUInt16LE(54);
    if (elf.readUInt32LE(header) !== PT_INTERP) continue;
    const start = Number(elf.readBigUInt64LE(header + 8));
    const loader = elf.toString("latin1", start, elf.indexOf(0, start));
    return { ...platform, libc: [loader.includes("musl") ? "musl" : "glibc"] };
  }
  return platform;
}

function workspaceVersion() {
  const sections = fs.readFileSync(join(ROOT, "Cargo.toml"), "utf8").split(/^\[/m);
  const version = sections.find((text) => text.startsWith("workspace.package]"))?.match(/^version = "(.+)"/m)?.[1];
  if (!version) throw new Error("Cargo.toml has no version under [workspace.package]");
  return version;
}

/**
 * @param {string} cwd
 * @param {string} program
 * @param {string[]} args
 */
function run(cwd, program, ...args) {
  execFileSync(program, args, { cwd, stdio: ["ignore", "inherit", "inherit"] });
}

/** @param {string} folder */
function compileInto(folder) {
  const tsc = join(ROOT, "node_modules/.bin/tsc");
  if (!fs.existsSync(tsc)) run(ROOT, "npm", "ci", "--include=dev", "--ignore-scripts", "--no-audit", "--no-fund");
  run(__dirname, tsc, "--outDir", folder);
}

/**
 * @param {string} folder
 * @param {object} manifest
 * @param {string} out
 */
function pack(folder, manifest, out) {
  fs.writeFileSync(join(folder, "package.json"), `${JSON.stringify(manifest, null, 2)}\n`);
  fs.copyFileSync(join(ROOT, "LICENSE"), join(folder, "LICENSE"));
  run(folder, "npm", "pack", "--offline", "--loglevel=warn", "--pack-destination", out);
}

/** @param {string[]} args */
function main(args) {
  if (args.length !== 2) throw new Error("usage: clients/node/pack BINARY OUT");
  const [binary, out] = args.map((path) => resolve(path));
  const { private: _, ...manifest } = JSON.parse(fs.readFileSync(join(__dirname, "package.json"), "utf8"));
  const [platform, version] = [platformOf(binary), workspaceVersion()];
  const name = `${manifest.name}-linux-${platform.cpu[0]}`;
  fs.mkdirSync(out, { recursive: true });
  const stage = fs.mkdtempSync(join(tmpdir(), "handler-pack-"));
  try {
    compileInto(join(stage, "client/dist"));
    pack(join(stage, "client"), { ...manifest, version, optionalDependencies: { [name]: version } }, out);

    fs.mkdirSync(join(stage, "platform/bin"), { recursive: true });
    fs.copyFileSync(binary, join(stage, "platform/bin/handler"));
    fs.chmodSync(join(stage, "platform/bin/handler"), 0o755);
    // npm links the binary itself, so no launcher stands between it and its signals or streams.
    const contents = { bin: { handler: "bin/handler" }, preferUnplugged: true };
    const description = `The handler command, for ${manifest.name}.`;
    pack(
      join(stage, "platform"),
      { name, version, description, license: manifest.license, ...platform, ...contents },
      out,
    );
  } finally {
    fs.rmSync(stage, { recursive: true, force: true });
  }
}

try {
  main(process.argv.slice(2));
} catch (error) {
  console.error(`error: ${error instanceof Error ? error.message : error}`);
  process.exitCode = 1;
}
