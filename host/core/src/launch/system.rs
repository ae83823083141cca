//! What every confined process gets: the system's files and a few variables.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use handler_sandbox::Network;

use crate::settings::proxy::may_inherit;

/// Parts of `/usr` and `/usr/local`. Not the whole: images keep applications and their secrets in `/usr/src`.
const INSTALLED: [&str; 9] = ["bin", "sbin", "lib", "lib32", "lib64", "libexec", "share", "include", "games"];

/// Named files, never all of `/etc`: root without capabilities can still read `/etc/shadow`.
#[rustfmt::skip]
const SHARED: &[&str] = &[
    "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/etc/alternatives", "/etc/ld.so.cache",
    "/etc/localtime", "/etc/os-release", "/etc/passwd", "/etc/group", "/etc/nsswitch.conf", "/etc/hosts", "/etc/fonts",
    "/etc/mime.types", "/etc/apache2/mime.types", "/etc/httpd/mime.types", "/etc/httpd/conf/mime.types",
    "/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/ssl/openssl.cnf", "/etc/ca-certificates/extracted",
    "/etc/pki/tls/certs", "/etc/pki/tls/cert.pem", "/etc/pki/tls/openssl.cnf", "/etc/pki/ca-trust/extracted",
    "/etc/crypto-policies", "/etc/pki/java/cacerts", "/sys/devices/system/cpu",
];
const FOR_NETWORK: [&str; 5] =
    ["/etc/resolv.conf", "/etc/host.conf", "/etc/gai.conf", "/etc/services", "/etc/protocols"];
/// What a system's Java keeps in `/etc/java-*`. Not the whole: `management` and `net.properties` may hold passwords.
#[rustfmt::skip]
const JAVA_SETTINGS: &[&str] = &[
    "jvm-amd64.cfg", "jvm-aarch64.cfg", "logging.properties", "security/java.security", "security/policy",
    "security/blocked.certs", "security/public_suffix_list.dat",
];
static FOR_JAVA: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let entries = std::fs::read_dir("/etc").into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"java"));
    folders.flat_map(|folder| JAVA_SETTINGS.iter().map(move |name| folder.path().join(name))).collect()
});

pub(crate) fn paths(network: Network) -> impl Iterator<Item = PathBuf> {
    let installed =
        ["/usr", "/usr/local"].into_iter().flat_map(|prefix| INSTALLED.map(|part| Path::new(prefix).join(part)));
    let for_network = FOR_NETWORK.iter().filter(move |_| network != Network::None);
    installed.chain(SHARED.iter().chain(for_network).map(PathBuf::from)).chain(FOR_JAVA.iter().cloned())
}

/// The host's variables, without those that hold its credentials: its tokens and keys, and an OTLP receiver's.
pub(crate) fn inherited() -> impl Iterator<Item = (OsString, OsString)> {
    std::env::vars_os().filter(|(name, value)| {
        let (name, value) = (name.as_encoded_bytes(), value.as_encoded_bytes());
        let is_login = name.ends_with(b"_HEADERS") || (name.ends_with(b"_ENDPOINT") && value.contains(&b'@'));
        !(name.starts_with(b"HANDLER_") || (name.starts_with(b"OTEL_") && is_login))
    })
}

/// The environment before the policy's own variables. `programs` goes first on its `PATH`.
pub(crate) fn environment(inherit: bool, network: Network, programs: Option<&Path>) -> BTreeMap<OsString, OsString> {
    let system = ["/usr/local/bin", "/usr/bin", "/bin"].map(Path::new);
    let folders = programs.filter(|folder| !system.contains(folder)).into_iter().chain(system);
    let path = std::env::join_paths(folders).or_else(|_| std::env::join_paths(system)).unwrap_or_default();
    let mut env = BTreeMap::from([("PATH".into(), path), ("LANG".into(), "C.UTF-8".into())]);
    if inherit {
        env.extend(inherited().filter(|(_, value)| may_inherit(value, network == Network::Gated)));
    }
    if network == Network::Gated {
        // Look-ups go over TCP, where the gate answers them, and for the name as given.
        env.extend([("RES_OPTIONS".into(), "use-vc".into()), ("LOCALDOMAIN".into(), ".".into())]);
    }
    env
}
