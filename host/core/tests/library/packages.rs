//! Packages through the library, with a small one from the registry that this machine's pip or uv is set up for.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use handler_host::{Ceiling, ErrorKind, Host, HostBuilder, Language, Places, Policy, Request, RequestBody};
use tempfile::TempDir;

use crate::support::{kind, python};

const SIX: &str = "six==1.16.0";
const VERSION: &str = "import six\ndef handler(input): return six.__version__";

fn with_own_cache() -> (HostBuilder, TempDir) {
    let (mut places, cache) = (Places::from_env(), tempfile::tempdir().unwrap());
    places.cache = Some(cache.path().into());
    (Host::builder().places(places), cache)
}

#[tokio::test]
async fn calls_share_one_install_and_hold_it_until_the_host_ends() {
    let ((builder, _cache), steps) = (with_own_cache(), Arc::new(Mutex::new(Vec::new())));
    let heard = steps.clone();
    let host = builder.on_progress(move |step| heard.lock().unwrap().push(step.clone())).build();
    let call = || host.run(python(VERSION).package(SIX));
    for outcome in <[_; 3]>::from(tokio::join!(call(), call(), call())) {
        assert_eq!(outcome.into_result().unwrap().as_str(), r#""1.16.0""#);
    }
    let ends: Vec<_> = steps.lock().unwrap().iter().filter(|step| step.done).map(|step| step.message.clone()).collect();
    assert_eq!(ends, ["installing six==1.16.0: done"]);
    assert_eq!(host.prune_package_sets(Duration::ZERO).unwrap(), []);
    let [set] = &host.package_sets().unwrap()[..] else { panic!("there is one set") };
    assert!(set.in_use && set.resolved["six"] == "1.16.0");

    host.shutdown().await;
    crate::support::eventually(|| host.prune_package_sets(Duration::ZERO).unwrap().len() == 1).await;
}

#[tokio::test]
async fn what_may_not_be_installed_is_refused_before_the_cache_is_touched() {
    let (builder, cache) = with_own_cache();
    let host = builder.build();
    let body = RequestBody::from_bytes(r#"{"language": "python", "source": "1", "packages": ["six"]}"#).unwrap();
    let strangers = body.into_request(None, &Policy::default(), &Ceiling::default()).unwrap();
    assert_eq!(kind(&host.run(strangers).await), Some(ErrorKind::Denied));
    for request in [
        python("1").package("./six"),
        (0..101).fold(python("1"), |request, index| request.package(format!("six!={index}"))),
        Request::new(Language::Node, "1").package("a@1").package("a@2"),
        Request::new(Language::Wasm, "1").package("a"),
    ] {
        assert_eq!(kind(&host.run(request).await), Some(ErrorKind::InvalidRequest));
    }
    let refusing = with_own_cache().0.refuse_execution("off").build();
    assert_eq!(refusing.install(python("1").package(SIX)).await.unwrap_err().kind, ErrorKind::Denied);
    assert_eq!(cache.path().read_dir().unwrap().count(), 0);
}
