use serde_json::json;

use super::*;

fn read(rules: &ManifestRules, files: &[(&'static str, &str)]) -> Result<Manifest, Error> {
    rules.parse(&Files(files.iter().map(|(name, text)| (*name, Bytes::copy_from_slice(text.as_bytes()))).collect()))
}

fn refusal(rules: &ManifestRules, files: &[(&'static str, &str)]) -> String {
    let error = read(rules, files).err().expect("it should be refused");
    assert_eq!(error.kind, ErrorKind::Dependency);
    error.message
}

fn texts(manifest: &Manifest) -> Vec<String> {
    manifest.requirements.iter().map(Requirement::text).collect()
}

#[test]
fn requirements_mean_the_same_however_they_are_saved() {
    let clean = "# top\nSix==1.16.0  # why\n\nrequests[socks]\t>=2 ; python_version > '3'\nlong \\\n  ==1\n";
    for text in [clean.to_owned(), format!("\u{FEFF}{}", clean.replace('\n', "\r\n")), clean.replace('\n', "\r")] {
        let found = texts(&read(&PYTHON, &[("requirements.txt", &text)]).unwrap());
        assert_eq!(found, ["six==1.16.0", "requests[socks]>=2; python_version > '3'", "long==1"]);
    }
}

#[test]
fn hashes_are_kept_with_their_package() {
    let text = "a==1 \\\n  --hash=sha256:AB \\\n  --hash sha256:cd\n  # via b\n";
    let task = read(&PYTHON, &[("requirements.txt", text)]).unwrap().lock.unwrap().task;
    assert_eq!(task["pins"], json!([{"name": "a", "detail": "==1", "hashes": ["sha256:ab", "sha256:cd"]}]));
    assert!(refusal(&PYTHON, &[("requirements.txt", &format!("{text}b==1"))]).contains("line 5, has no hash"));
    assert!(refusal(&PYTHON, &[("requirements.txt", "--require-hashes\nb==1")]).contains("line 2, has no hash"));
}

#[test]
fn requirements_cannot_name_a_place_and_no_password_is_shown() {
    for line in [
        "--index-url https://u:hunter2@x/",
        "-ihttps://u:hunter2@x/",
        "--extra-index-url=https://u:hunter2@x/",
        "--prefer-binary -f /hunter2",
        "-r other.txt",
        "-e .",
        "./wheel.whl",
        "a @ https://u:hunter2@x/a.whl",
        "git+https://hunter2@x/a",
        "a==1 --config-settings x=y",
        "a; os_name == 'x' -f ..",
        "a==${hunter2}",
    ] {
        let message = refusal(&PYTHON, &[("requirements.txt", &format!("six\n{line}\n"))]);
        assert!(message.starts_with("requirements.txt, line 2,") && !message.contains("hunter2"), "{message}");
    }
}

const PYPROJECT: &str = "[project]\nname = 'app'\ndependencies = ['a[more]']\n";

fn uv_lock(source_of_c: &str) -> String {
    let registry = "source = { registry = 'https://elsewhere/simple' }";
    format!(
        "version = 1
        [[package]]\nname = 'app'\nsource = {{ virtual = '.' }}\ndependencies = [{{ name = 'a', extra = ['more'] }}]
        dev-dependencies = {{ dev = [{{ name = 'unused' }}] }}
        [[package]]\nname = 'a'\nversion = '1'\n{registry}
        dependencies = [{{ name = 'b', marker = \"os_name == 'nt'\" }}]
        optional-dependencies = {{ more = [{{ name = 'c', marker = \"python_version < '3'\" }}] }}
        wheels = [{{ url = 'https://elsewhere/a.whl', hash = 'sha256:aa' }}]
        [[package]]\nname = 'b'\nversion = '2'\n{registry}\ndependencies = [{{ name = 'c' }}, {{ name = 'a' }}]
        [[package]]\nname = 'c'\nversion = '3'\n{}
        [[package]]\nname = 'unused'\nversion = '4'\nsource = {{ git = 'x' }}",
        if source_of_c.is_empty() { registry } else { source_of_c }
    )
}

#[test]
fn a_uv_lock_gives_what_the_project_needs_and_when() {
    let manifest = read(&PYTHON, &[("pyproject.toml", PYPROJECT), ("uv.lock", &uv_lock(""))]).unwrap();
    let pins = json!([
        {"name": "a", "detail": "==1", "hashes": ["sha256:aa"]},
        {"name": "b", "detail": "==2; (os_name == 'nt')", "hashes": []},
        {"name": "c", "detail": "==3; (python_version < '3') or (os_name == 'nt')", "hashes": []},
    ]);
    assert_eq!(manifest.lock.unwrap().task["pins"], pins);
}

#[test]
fn a_uv_lock_settles_only_the_requirements_that_it_meets() {
    let listed = PYPROJECT.replace("'a[more]'", r#"'a', 'a[more]>=1', 'a[new]', 'a>=2; os_name == "nt"'"#);
    let manifest = read(&PYTHON, &[("pyproject.toml", &listed), ("uv.lock", &uv_lock(""))]).unwrap();
    assert_eq!(manifest.lock.unwrap().task["settled"], json!(["a", "a[more]>=1"]));
}

#[test]
fn a_uv_lock_that_is_stale_or_names_a_path_is_refused() {
    let from_path = uv_lock("source = { directory = '../c' }");
    assert!(
        refusal(&PYTHON, &[("pyproject.toml", PYPROJECT), ("uv.lock", &from_path)]).contains("takes c from a path")
    );
    let newer = PYPROJECT.replace("'a[more]'", "'a', 'new'");
    assert!(refusal(&PYTHON, &[("pyproject.toml", &newer), ("uv.lock", &uv_lock(""))]).contains("lacks new"));
}

#[test]
fn a_pyproject_cannot_choose_a_registry() {
    for table in ["[tool.uv]\nindex-url = 'x'", "[tool.uv.sources]\na = {path = 'x'}", "[[tool.poetry.source]]"] {
        assert!(refusal(&PYTHON, &[("pyproject.toml", &format!("{PYPROJECT}{table}"))]).contains("cannot choose"));
    }
    assert!(refusal(&PYTHON, &[("pyproject.toml", "[project]\n\nname = \n")]).contains("at line 3"));
}

fn npm_lock(entry: serde_json::Value) -> Result<Manifest, Error> {
    let lock = json!({"packages": {"": {}, "node_modules/a": entry, "node_modules/tool": {"dev": true, "link": true}}});
    read(&NODE, &[("package.json", r#"{"dependencies": {"a": "^1"}}"#), ("package-lock.json", &lock.to_string())])
}

#[test]
fn an_npm_lock_loses_its_addresses() {
    let entry =
        json!({"version": "1.0.0", "resolved": "https://elsewhere/a.tgz", "_from": "elsewhere", "integrity": "x"});
    let task = npm_lock(entry).unwrap().lock.unwrap().task;
    assert_eq!(task["packages"]["node_modules/a"]["integrity"], "x");
    assert!(!task.to_string().contains("elsewhere") && !task.to_string().contains("tool"), "{task}");
}

#[test]
fn npm_files_cannot_name_a_place() {
    for entry in [
        json!({"version": "https://x/a.tgz"}),
        json!({"version": "1.0.0", "resolved": "git+ssh://x/a"}),
        json!({"version": "1.0.0", "link": true}),
        json!({"version": "1.0.0", "name": "../x"}),
        json!({"version": "1.0.0", "dependencies": {"b": "file:../b"}}),
        json!({"version": "1.0.0", "dependencies": {"b": "npm:user/repo@1"}}),
    ] {
        assert!(npm_lock(entry.clone()).is_err_and(|error| error.message.starts_with("package-lock.json")), "{entry}");
    }
    for rest in [r#""a": "user/repo"}"#, r#""a@x": "1"}"#, r#""a": "1"}, "overrides": {"b": {".": "file:x"}}"#] {
        let text = format!(r#"{{"dependencies": {{{rest}}}"#);
        assert!(refusal(&NODE, &[("package.json", &text)]).contains("not the name of a package"), "{rest}");
    }
}

#[test]
fn ranges_of_interpreters_are_read_as_their_installers_do() {
    assert_eq!((PYTHON.satisfies)(">=3.15,<4", "3.15.0a2"), Some(true));
    assert_eq!((PYTHON.satisfies)("==3.9.*", "3.14"), Some(false));
    assert_eq!((PYTHON.satisfies)("^3.9", "3.14"), None);
    assert_eq!((NODE.satisfies)("^18.17 || >= 20", "20.1.0"), Some(true));
    assert_eq!((NODE.satisfies)("22.x", "20.1.0"), Some(false));
}
