//! Says how to declare the package that an import missed.

use super::metadata::{comment_sign, has_block};
use super::requirement::Requirement;
use super::wasi::USE_PROCESS;
use crate::job::Job;
use crate::{Language, Runtime};

/// Well-known Python packages whose module has another name.
#[rustfmt::skip]
const PROVIDERS: &[(&str, &str)] = &[
    ("Crypto", "pycryptodome"), ("OpenSSL", "pyopenssl"), ("PIL", "pillow"), ("attr", "attrs"),
    ("bs4", "beautifulsoup4"), ("cv2", "opencv-python-headless"), ("dateutil", "python-dateutil"), ("dns", "dnspython"),
    ("docx", "python-docx"), ("dotenv", "python-dotenv"), ("fitz", "pymupdf"), ("git", "gitpython"), ("jwt", "pyjwt"),
    ("pkg_resources", "setuptools"), ("pptx", "python-pptx"), ("psycopg2", "psycopg2-binary"),
    ("skimage", "scikit-image"), ("sklearn", "scikit-learn"), ("slugify", "python-slugify"), ("yaml", "pyyaml"),
];
/// Parts of Python that some builds lack. A package of such a name is a stranger's.
const STANDARD: &[&str] = &["curses", "ensurepip", "idlelib", "msvcrt", "tkinter", "turtle", "venv", "winreg"];

pub(crate) fn for_missing_module(module: &str, job: &Job) -> Option<String> {
    let (language, wasi) = (job.request.language, job.request.runtime(&job.policy) == Runtime::Wasi);
    let contents = job.packages.as_ref().map(|set| &set.record.contents);
    let top = match language {
        Language::Python => module.split('.').next()?.to_owned(),
        _ => module.split('/').take(if module.starts_with('@') { 2 } else { 1 }).collect::<Vec<_>>().join("/"),
    };
    if let Some((name, _)) = contents.and_then(|it| it.native.iter().find(|(_, modules)| modules.contains(&top))) {
        return wasi.then(|| format!("{name} has native code, which the WASI runtime cannot load; {USE_PROCESS}"));
    }
    // Python names the first part that it missed, so the package of a dotted name is there.
    if language == Language::Python && (top != module || STANDARD.contains(&module)) {
        return None;
    }
    let provider = PROVIDERS.iter().find(|(name, _)| language == Language::Python && *name == top);
    let package = Requirement::parse(language, provider.map_or(&top, |(_, package)| package)).ok()?;
    let name = package.name;
    if !package.detail.is_empty() || contents.is_some_and(|contents| contents.resolved.contains_key(&name)) {
        return None;
    }
    let sign = comment_sign(language);
    let mut hint = String::new();
    if wasi {
        hint += "the WASI runtime sees none of this machine's packages, as --runtime process does; ";
    }
    if has_block(language, &job.request.source) {
        return Some(format!("{hint}if the package is named {name}, add \"{name}\" to the source's dependencies"));
    }
    Some(format!(
        "{hint}if the package is named {name}, pass --with {name}, or start the source with:\n\
         {sign} /// script\n{sign} dependencies = [\"{name}\"]\n{sign} ///"
    ))
}
