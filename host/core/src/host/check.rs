//! Finds out whether calls can run here.

use futures_util::FutureExt;

use crate::{Check, EnvCheck, Host, Language, Policy, Request, Runtime};

impl Host {
    /// Checks the prerequisites of calls in these languages under the host's policy; with none, Python and Node.
    ///
    /// An unknown language is no failure here: rejecting it is the call's job.
    pub async fn env_check(&self, languages: &[&str]) -> EnvCheck {
        self.env_check_under(languages, self.policy()).await
    }

    /// As [`Self::env_check`], under another policy.
    pub async fn env_check_under(&self, languages: &[&str], policy: &Policy) -> EnvCheck {
        let mut wanted = if languages.is_empty() { Language::interpreted().collect() } else { Vec::new() };
        for language in languages.iter().filter_map(|name| name.parse().ok()) {
            if !wanted.contains(&language) {
                wanted.push(language);
            }
        }
        let only_plugins = wanted == [Language::Wasm];
        let (mut checks, protections) = if policy.runtime == Runtime::Wasi || only_plugins {
            self.0.wasi.check(&wanted, policy).await
        } else {
            let (plugins, interpreted): (Vec<_>, Vec<_>) =
                wanted.iter().partition(|language| **language == Language::Wasm);
            let (mut checks, protections) = {
                let can_call = self.check_execution().is_ok();
                let call = |request: Request| self.run_trial(request).boxed();
                self.0.process.check(&interpreted, policy, if can_call { Some(&call) } else { None }).await
            };
            if !plugins.is_empty() {
                let (wasi_checks, _) = self.0.wasi.check(&plugins, policy).await;
                checks.extend(wasi_checks.into_iter().filter(|check| check.name == Language::Wasm.as_str()));
            }
            (checks, protections)
        };
        if let Some(proxy) = self.0.settings.proxy.as_ref().filter(|_| policy.runtime == Runtime::Process) {
            let detail = format!("granted connections go through {proxy}");
            checks.push(Check::new("proxy", self.0.settings.check_proxy(policy).map(|()| detail)));
        }
        if let Err(refusal) = self.check_execution() {
            checks.push(Check::new("allow_exec", Err(refusal)));
        }
        EnvCheck { ok: checks.iter().all(|check| check.ok), checks, protections }
    }
}
