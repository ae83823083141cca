// The common calls of Node's `fs`, in their three styles. All of them block.
"use strict";

const { Buffer, toBytes, wrap } = require("./buffer.js");
const { crypto } = require("./crypto.js");
const { bytesOf, coded, log, natives, wellFormed } = require("./host.js");
const { timers } = require("./loop.js");
const { path } = require("./path.js");
const { lacking, unsupported } = require("./unsupported.js");
const { URL, fileURLToPath } = require("./url.js");

const { parse, stringify } = JSON;
const CHUNK = 1 << 20;
const constants = {
  ...{ F_OK: 0, X_OK: 1, W_OK: 2, R_OK: 4, COPYFILE_EXCL: 1 },
  ...{ O_RDONLY: 0, O_WRONLY: 1, O_RDWR: 2, O_CREAT: 0o100, O_EXCL: 0o200, O_TRUNC: 0o1000, O_APPEND: 0o2000 },
  ...{ S_IFMT: 0o170000, S_IFDIR: 0o40000, S_IFREG: 0o100000, S_IFLNK: 0o120000 },
  ...{ S_IRUSR: 0o400, S_IWUSR: 0o200, S_IXUSR: 0o100 },
};
const STANDARD_STREAMS = ["/dev/stdin", "/dev/stdout", "/dev/stderr"];
/** Linux's numbers. @type {Record<number, string>} */
const ERRORS = {
  1: "EPERM: operation not permitted",
  2: "ENOENT: no such file or directory",
  9: "EBADF: bad file descriptor",
  11: "EAGAIN: resource temporarily unavailable",
  13: "EACCES: permission denied",
  16: "EBUSY: resource busy or locked",
  17: "EEXIST: file already exists",
  18: "EXDEV: cross-device link not permitted",
  20: "ENOTDIR: not a directory",
  21: "EISDIR: illegal operation on a directory",
  22: "EINVAL: invalid argument",
  24: "EMFILE: too many open files",
  27: "EFBIG: file too large",
  28: "ENOSPC: no space left on device",
  30: "EROFS: read-only file system",
  36: "ENAMETOOLONG: name too long",
  39: "ENOTEMPTY: directory not empty",
  40: "ELOOP: too many symbolic links encountered",
};

/** @param {any} file @returns {string} */
const nameOf = (file) => (file instanceof URL ? fileURLToPath(file) : file instanceof Buffer ? file.toString() : file);

/** @param {string} call @param {Record<string, any>} fields @param {Uint8Array} [data] */
function system(call, fields, data) {
  /** @type {Record<string, string>} */
  const paths = {};
  const request = { ...fields };
  for (const key of ["path", "dest"].filter((each) => each in fields)) {
    paths[key] = nameOf(fields[key]);
    request[key] = paths[key] === "" ? "" : wellFormed(path.resolve(paths[key]));
  }
  const text = stringify({ call, ...request });
  const answer = data ? natives.file(text, data) : natives.file(text);
  if (typeof answer !== "string") return answer;
  const { value, error } = parse(answer);
  if (error === undefined) return value;
  const cause = ERRORS[error] ?? "EIO: i/o error";
  const where = Object.values(paths).map((each) => ` '${each}'`);
  const details = { errno: -error, syscall: call, ...paths };
  throw Object.assign(coded(Error, cause.split(":")[0], `${cause}, ${call}${where.join(" ->")}`), details);
}

/** Gives `undefined` in place of the errors with these codes. @template T @param {string[]} codes @param {() => T} action */
function ignoring(codes, action) {
  try {
    return action();
  } catch (error) {
    if (!codes.includes(/** @type {any} */ (error).code)) throw error;
    return undefined;
  }
}

class Entry {
  mode = 0;
  /** @param {number} type */
  #is = (type) => this.mode >> 12 === type;
  isFIFO() {
    return this.#is(1);
  }
  isCharacterDevice() {
    return this.#is(2);
  }
  isDirectory() {
    return this.#is(4);
  }
  isBlockDevice() {
    return this.#is(6);
  }
  isFile() {
    return this.#is(8);
  }
  isSymbolicLink() {
    return this.#is(10);
  }
  isSocket() {
    return this.#is(12);
  }
}
class Dirent extends Entry {}
class Stats extends Entry {}

/** @param {string} call @param {Record<string, unknown>} fields @param {any} [options] @returns {any} */
function status(call, fields, options) {
  if (options?.bigint) throw unsupported("the bigint option of fs.stat");
  const found = ignoring(options?.throwIfNoEntry === false ? ["ENOENT", "ENOTDIR"] : [], () => system(call, fields));
  if (!found) return undefined;
  const dates = ["atime", "mtime", "ctime", "birthtime"].map((name) => [
    name,
    new Date(Math.round(found[`${name}Ms`])),
  ]);
  return Object.assign(new Stats(), found, Object.fromEntries(dates));
}

/** @param {any} options */
const optionsOf = (options) => (typeof options === "string" ? { encoding: options } : (options ?? {}));

/** @param {unknown} mode */
const modeOf = (mode) => (typeof mode === "string" ? Number.parseInt(mode, 8) : mode);

/** @template T @param {unknown} file a path or a descriptor @param {string} flags @param {(fd: number) => T} action @param {unknown} [mode] */
function withFile(file, flags, action, mode) {
  if (typeof file === "number") return action(file);
  const fd = calls.open(file, flags, mode);
  try {
    return action(fd);
  } finally {
    calls.close(fd);
  }
}

/** @param {number} fd @param {number} length @param {unknown} [position] @returns {Uint8Array} */
const read = (fd, length, position) =>
  fd === 0 ? new Uint8Array() : system("read", { fd, length, position: at(position) });

/** @param {unknown} position */
const at = (position) =>
  position === null || position === undefined || Number(position) < 0 ? null : Number(position);

/** @param {number} fd @param {Uint8Array} bytes @param {unknown} [position] */
function write(fd, bytes, position) {
  if (fd === 1 || fd === 2) log(fd === 1 ? "stdout" : "stderr", bytes);
  else {
    const start = at(position);
    for (let done = 0; done < bytes.length; done += CHUNK) {
      system("write", { fd, position: start === null ? null : start + done }, bytes.subarray(done, done + CHUNK));
    }
  }
  return bytes.length;
}

/** Each is the synchronous form. @type {Record<string, (...values: any[]) => any>} */
const calls = {
  open(file, flags = "r", mode = 0o666) {
    if (typeof flags !== "string") throw unsupported("fs.open with numeric flags");
    if (STANDARD_STREAMS.includes(file)) return STANDARD_STREAMS.indexOf(file);
    const has = (/** @type {RegExp} */ letters) => letters.test(flags);
    const access = { read: has(/[r+]/), write: has(/[wa+]/), append: has(/a/) };
    const making = { create: has(/[wa]/), truncate: has(/w/), exclusive: has(/x/), mode: modeOf(mode ?? 0o666) };
    return system("open", { path: file, ...access, ...making });
  },
  close: (fd) => (fd in STANDARD_STREAMS ? undefined : void system("close", { fd })),
  read(fd, buffer, ...rest) {
    const [offset = 0, length = buffer.byteLength - offset, position] =
      typeof rest[0] === "object" && rest[0] ? [rest[0].offset, rest[0].length, rest[0].position] : rest;
    let done = 0;
    while (done < length) {
      const start = at(position);
      const bytes = read(fd, length - done, start === null ? null : start + done);
      bytesOf(buffer).set(bytes, offset + done);
      done += bytes.length;
      if (bytes.length < CHUNK) break;
    }
    return done;
  },
  write(fd, data, ...rest) {
    if (typeof data === "string") return write(fd, toBytes(data, rest[1]), rest[0]);
    const [offset, length, position] =
      typeof rest[0] === "object" && rest[0] ? [rest[0].offset, rest[0].length, rest[0].position] : rest;
    return write(
      fd,
      bytesOf(data)
        .subarray(offset ?? 0)
        .subarray(0, length ?? undefined),
      position,
    );
  },
  readFile(file, options) {
    const { encoding, flag = "r" } = optionsOf(options);
    const contents = withFile(file, flag, (fd) => {
      const parts = [read(fd, 1 << 16)];
      while (parts[parts.length - 1].length) parts.push(read(fd, CHUNK));
      return parts.length === 2 ? wrap(parts[0]) : Buffer.concat(parts);
    });
    return encoding ? contents.toString(encoding) : contents;
  },
  writeFile(file, data, options) {
    const { encoding, mode, flag = "w" } = optionsOf(options);
    const bytes = toBytes(data, encoding);
    withFile(file, flag, (fd) => write(fd, bytes), mode);
  },
  appendFile: (file, data, options) => calls.writeFile(file, data, { flag: "a", ...optionsOf(options) }),
  copyFile: (from, to, mode) => calls.writeFile(to, calls.readFile(from), { flag: mode & 1 ? "wx" : "w" }),
  ftruncate: (fd, length = 0) => void system("ftruncate", { fd, length }),
  truncate: (file, length) => withFile(file, "r+", (fd) => calls.ftruncate(fd, length)),
  stat: (file, options) => status("stat", { path: file }, options),
  lstat: (file, options) => status("lstat", { path: file }, options),
  fstat: (fd, options) => status("fstat", { fd }, options),
  access(file, mode = 0) {
    system("access", { path: file, write: (mode & constants.W_OK) > 0, run: (mode & constants.X_OK) > 0 });
  },
  readdir(folder, options) {
    const { encoding, withFileTypes, recursive } = optionsOf(options);
    if (encoding && !/^utf-?8$/i.test(encoding)) throw unsupported("fs.readdir with another encoding than UTF-8");
    const found = [];
    const folders = [""];
    for (const inner of folders) {
      const parentPath = inner ? path.join(nameOf(folder), inner) : nameOf(folder);
      for (const [name, mode] of system("scandir", { path: parentPath }).sort()) {
        const entry = Object.assign(new Dirent(), { name, mode, parentPath, path: parentPath });
        found.push(withFileTypes ? entry : path.join(inner, name));
        if (recursive && entry.isDirectory()) folders.push(path.join(inner, name));
      }
    }
    return found;
  },
  mkdir(folder, options) {
    const mode = modeOf((typeof options === "object" ? options?.mode : options) ?? 0o777);
    if (!options?.recursive) return void system("mkdir", { path: folder, mode });
    if (calls.stat(folder, { throwIfNoEntry: false })?.isDirectory()) return undefined;
    const name = nameOf(folder);
    const parent = path.dirname(name);
    const first = parent === name ? undefined : ignoring(["ENOENT"], () => calls.mkdir(parent, options));
    calls.mkdir(name, mode);
    return first ?? name;
  },
  mkdtemp(prefix) {
    const folder = nameOf(prefix) + crypto.randomUUID().slice(0, 6);
    calls.mkdir(folder, 0o700);
    return folder;
  },
  rmdir: (folder, options) => (options?.recursive ? calls.rm(folder, options) : void system("rmdir", { path: folder })),
  unlink: (file) => void system("unlink", { path: file }),
  rm(file, options) {
    const found = calls.lstat(file, { throwIfNoEntry: !options?.force });
    if (!found) return;
    if (!found.isDirectory()) return calls.unlink(file);
    if (!options?.recursive) throw coded(Error, "ERR_FS_EISDIR", `Path is a directory: ${nameOf(file)}`);
    for (const name of calls.readdir(file)) calls.rm(path.join(nameOf(file), name), options);
    calls.rmdir(file);
  },
  rename: (from, to) => void system("rename", { path: from, dest: to }),
  readlink: (file) => system("readlink", { path: file }),
  realpath: (file) => path.resolve(system("realpath", { path: file })),
};

/** @param {unknown} file */
function existsSync(file) {
  try {
    return calls.access(file) === undefined;
  } catch {
    return false;
  }
}

const RARE = "chmod chown cp glob lchown link lutimes opendir statfs symlink utimes";
const RARE_ON_DESCRIPTORS = "fchmod fchown fdatasync fsync futimes readv writev";
/** @type {any} */
const promises = lacking({ constants }, "fs.promises.", `${RARE} open watch`);
/** @type {any} */
const fs = lacking(
  { constants, promises, existsSync, Dirent, Stats },
  "fs.",
  `${`${RARE} ${RARE_ON_DESCRIPTORS}`.replace(/\w+/g, "$& $&Sync")} ReadStream WriteStream createReadStream
  createWriteStream exists openAsBlob watch watchFile`,
);
for (const [name, call] of Object.entries(calls)) {
  fs[`${name}Sync`] = call;
  fs[name] = (/** @type {any[]} */ ...values) => {
    const callback = values.pop();
    if (typeof callback !== "function")
      throw coded(TypeError, "ERR_INVALID_ARG_TYPE", "The callback must be a function");
    try {
      const result = call(...values);
      timers.setImmediate(callback, null, result, ...(name === "read" || name === "write" ? [values[1]] : []));
    } catch (error) {
      timers.setImmediate(callback, error);
    }
  };
  if (!/^(open|close|read|write|fstat|ftruncate)$/.test(name)) {
    promises[name] = async (/** @type {unknown[]} */ ...values) => call(...values);
  }
}

module.exports = { fs };
