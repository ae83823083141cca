// Reads a handler's file or folder, for a server that cannot.

import { existsSync } from "node:fs";
import { readdir, readFile, realpath, stat } from "node:fs/promises";
import { extname, join, sep } from "node:path";
import { Failure, invalid } from "./outcome.js";

const LANGUAGES = [
  { names: ["python", "python3", "py"], extensions: [".py"] },
  { names: ["node", "nodejs", "js", "javascript"], extensions: [".js", ".mjs", ".cjs"] },
  { names: ["typescript", "ts"], extensions: [".ts", ".mts", ".cts"] },
  { names: ["shell", "sh", "bash"], extensions: [".sh"] },
  { names: ["wasm"], extensions: [".wasm"] },
];
const LEFT_OUT = /^(\..*|__pycache__|node_modules)$/s;
/** What a virtual environment or a conda environment has at its top. */
const ENVIRONMENT_MARKS = ["pyvenv.cfg", "conda-meta"];
// The server has the real limits. These stop the reading of a folder that was never meant.
const MAX_ENTRIES = 20_000;
const MAX_BYTES = 256 << 20;
const UTF8 = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

interface Project {
  language: string;
  source: string;
  modules?: Record<string, string>;
}

export async function readProject(path: string, language?: string): Promise<Project> {
  try {
    const reader = new Reader(path);
    return await ((await stat(path)).isDirectory() ? reader.folder(language) : reader.file(path, language));
  } catch (error) {
    throw error instanceof Failure ? error : invalid(`cannot read ${path}: ${(error as Error).message}`);
  }
}

class Reader {
  readonly #path: string;
  #entries = 0;
  #bytes = 0;

  constructor(path: string) {
    this.#path = path;
  }

  async file(path: string, wanted?: string): Promise<Project> {
    const language = wanted ?? LANGUAGES.find(({ extensions }) => extensions.includes(extname(path)))?.names[0];
    if (!language) throw invalid(`cannot tell the language of ${path} from its name`, "set language");
    const source = language === "wasm" ? (await this.#read(path)).toString("base64") : await this.#text(path);
    return { language, source };
  }

  async folder(wanted?: string): Promise<Project> {
    const root = await realpath(this.#path);
    const languages = LANGUAGES.filter(({ names }) => wanted == null || names.includes(wanted.toLowerCase()));
    if (languages.length === 0) throw invalid(`unsupported language ${JSON.stringify(wanted)}`);
    const candidates = languages.flatMap(({ extensions }) => extensions.map((extension) => `handler${extension}`));
    const [main, other] = (await readdir(root)).filter((name) => candidates.includes(name)).sort();
    if (!main) throw invalid(`the folder ${root} has no handler.* file`, `it needs one of ${candidates.join(", ")}`);
    if (other) throw invalid(`the handler in ${root} could be ${main} or ${other}`, "rename one, or set language");

    const names = await this.#list(root, "", [root]);
    const project = await this.file(join(root, main));
    // A plugin takes no modules.
    if (project.language === "wasm") return project;
    const modules: [string, string][] = [];
    for (const name of names) if (name !== main) modules.push([name, await this.#text(join(root, name))]);
    return { ...project, modules: Object.fromEntries(modules) };
  }

  /** The files under `prefix`. `above` holds the real folders that lead there, the root first. */
  async #list(root: string, prefix: string, above: string[]): Promise<string[]> {
    const names: string[] = [];
    for (const entry of (await readdir(join(root, prefix))).sort()) {
      const [name, path] = [prefix + entry, join(root, prefix, entry)];
      if (LEFT_OUT.test(entry)) continue;
      if (++this.#entries > MAX_ENTRIES) throw invalid(`${root} has too many files to send`);
      const isFolder = (await stat(path)).isDirectory();
      if (isFolder && ENVIRONMENT_MARKS.some((mark) => existsSync(join(path, mark)))) continue;
      const real = await realpath(path);
      if (above.includes(real)) throw invalid(`${path} is a link to a folder that holds it`);
      if (!real.startsWith(root + sep)) throw invalid(`${path} is a link that leads out of the handler's folder`);
      names.push(...(isFolder ? await this.#list(root, `${name}/`, [...above, real]) : [name]));
    }
    return names;
  }

  async #read(path: string): Promise<Buffer> {
    const status = await stat(path);
    if (!status.isFile()) throw invalid(`${path} is not a regular file`);
    this.#bytes += status.size;
    if (this.#bytes > MAX_BYTES) throw invalid(`${path} makes the handler too large to send`);
    return readFile(path);
  }

  async #text(path: string): Promise<string> {
    const bytes = await this.#read(path);
    try {
      if (!bytes.includes(0)) return UTF8.decode(bytes);
    } catch {
      // It is refused below.
    }
    const hint = "send it in files, or serve the handler by name";
    throw invalid(`${path} is not UTF-8 text, so it cannot be sent to a server as code`, hint);
  }
}
