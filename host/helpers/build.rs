//! Joins each helper and the files of its library into one source.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs};

use handler_archives::{Archive, OFFLINE_DIR, Registry, Result};

struct Helper {
    file: &'static str,
    library: Archive,
    /// The library's folder of CommonJS files.
    folder: &'static str,
    /// How the names start that the helper has no use for.
    unused: &'static [&'static str],
}

const TRANSPILER: Helper = Helper {
    file: "transpile.js",
    library: Archive {
        registry: Registry::Npm,
        package: "sucrase@3.35.1",
        file_name: "sucrase-3.35.1.tgz",
        sha256: "fa555afbe97fb4f4866084a8838cb66ff520aa1adcd211269b2708afda4bc9bf",
    },
    folder: "dist/",
    unused: &["esm/", "cli", "register", "computeSourceMap", "Options", "util/formatTokens"],
};
const VALIDATOR: Helper = Helper {
    file: "validate.js",
    library: Archive {
        registry: Registry::Npm,
        package: "@cfworker/json-schema@4.1.8",
        file_name: "cfworker-json-schema-4.1.8.tgz",
        sha256: "8dbd30f620da2746d0fb13352fcfc41f0f18304445f06dd75f1c56114cd3c803",
    },
    folder: "dist/commonjs/",
    unused: &[],
};

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-env-changed={OFFLINE_DIR}");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    for helper in [TRANSPILER, VALIDATOR] {
        let source = helper.source(&out).unwrap_or_else(|error| {
            helper.library.report_failure(&*error, "types");
            String::new()
        });
        fs::write(out.join(helper.file), source)?;
    }
    let mut hasher = DefaultHasher::new();
    fs::read(out.join(TRANSPILER.file))?.hash(&mut hasher);
    println!("cargo::rustc-env=TRANSPILER_VERSION={:016x}", hasher.finish());
    Ok(())
}

impl Helper {
    fn source(&self, out: &Path) -> Result<String> {
        // The documentation is built with no network, and runs nothing.
        if env::var_os("DOCS_RS").is_some() {
            return Ok(String::new());
        }
        // A folder that has only the engines' archives still builds all that it was filled for.
        if let Some(path) = self.library.offline_path().filter(|path| !path.exists()) {
            println!("cargo::warning={} is missing, so TypeScript and typed inputs may be unavailable", path.display());
            return Ok(String::new());
        }
        let is_used = |name: &str| name.ends_with(".js") && !self.unused.iter().any(|start| name.starts_with(start));
        let is_wanted = |path: &str| path == "LICENSE" || path.strip_prefix(self.folder).is_some_and(is_used);
        let mut source = "const files = {\n".to_owned();
        for (path, contents) in self.library.read(out, is_wanted)? {
            let text = String::from_utf8(contents)?;
            source += &match path.strip_prefix(self.folder) {
                Some(name) => format!("{name:?}(module, exports, require) {{\n{text}\n}},\n"),
                None => format!("/*\n{text}*/\n"),
            };
        }
        let [loader, own] = ["loader.js", self.file].map(|name| fs::read_to_string(Path::new("src").join(name)));
        Ok(format!(
            "{source}}};\nconst library = ((module) => {{\n{}return module.exports;\n}})({{}})(files);\n{}",
            loader?, own?
        ))
    }
}
