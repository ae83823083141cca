//! The process runtime's prerequisites. Each is tried the way a call meets it, so the two cannot disagree.

use futures_util::future::BoxFuture;
use handler_sandbox::{Layers, Sandbox, Spec};

use super::recipe::Recipe;
use super::serve::{self, Unserved};
use super::{ProcessRuntime, command};
use crate::launch::confine::{self, Confinement, Confiner, Needs};
use crate::launch::{Launcher, lacks};
use crate::policy::granted::Granted;
use crate::{Check, Error, Language, Outcome, Policy, Protection, Request, SandboxMode, blocking};

/// Runs a request as the host would.
pub(crate) type Trial<'a> = dyn Fn(Request) -> BoxFuture<'a, Outcome> + Sync + 'a;

impl ProcessRuntime {
    /// The checks named `temp_dir`, each language and `sandbox`, and the protections on offer. `call` runs a trial call.
    pub(crate) async fn check(
        &self,
        languages: &[Language],
        policy: &Policy,
        call: Option<&Trial<'_>>,
    ) -> (Vec<Check>, Vec<Protection>) {
        let (pools, own_policy) = (self.pools.clone(), policy.clone());
        let found = blocking(move || {
            let temp_dir = check_temp_dir(&pools.launcher);
            Ok((check_sandbox(&pools.launcher.confiner, &own_policy, temp_dir.is_ok()), temp_dir))
        });
        let (sandbox, temp_dir) = found.await.unwrap_or_else(|error| (Err(error.clone()), Err(error)));
        let call = call.filter(|_| temp_dir.is_ok() && sandbox.is_ok());
        let mut checks = vec![Check::new("temp_dir", temp_dir)];
        for language in languages {
            checks.push(Check::new(language.as_str(), self.check_language(*language, policy, call).await));
        }
        let protections = sandbox.as_ref().map(|(_, protections)| protections.clone()).unwrap_or_default();
        checks.push(Check::new("sandbox", sandbox.map(|(detail, _)| detail)));
        (checks, protections)
    }

    async fn check_language(
        &self,
        language: Language,
        policy: &Policy,
        call: Option<&Trial<'_>>,
    ) -> Result<String, Error> {
        let Some(description) = language.interpreter() else { return check_command(language, policy, call).await };
        let (launcher, writer) = (self.pools.launcher.clone(), policy.clone());
        blocking(move || {
            launcher.expect_writes(&writer);
            Ok(())
        })
        .await?;
        let interpreter = self.pools.launcher.interpreter(language).await?;
        let found = format!("{} at {}", interpreter.version, interpreter.program.display());
        if let Some(call) = call {
            try_call(call, Request::new(language, description.echo), policy, &found).await?;
            if description.parent.has_threads {
                return Ok(match self.try_forking(language, policy).await {
                    Ok(()) => format!("{found}; forks"),
                    Err(why) => format!("{found}; starts ahead: {why}"),
                });
            }
        }
        Ok(found)
    }

    /// Has a parent fork a process, and that prove itself. The error is why that does not work.
    async fn try_forking(&self, language: Language, policy: &Policy) -> Result<(), String> {
        let granted = Granted::look_up(policy).await.map_err(|error| error.message)?;
        let recipe = Recipe::new(language, policy, Confinement::new(policy, granted), None);
        let pool = self.pools.get(&recipe, policy, false).await.map_err(|error| error.message)?;
        let base = pool.base().map_err(|error| error.message)?;
        let loaded = serve::wait_for_parent(&pool, &base).await;
        if let Some(why) = pool.why_not_fork() {
            return Err(why);
        }
        if let Err(Unserved::Sandbox(error)) = loaded {
            return Err(error.message);
        }
        let mut worker = pool.spawn_now(Some(&base)).map_err(|error| error.message)?;
        let answered = serve::prove(&pool, &mut worker).await.map_err(|error| error.message)?;
        if answered { Ok(()) } else { Err("its forks do not answer".into()) }
    }
}

async fn check_command(language: Language, policy: &Policy, call: Option<&Trial<'_>>) -> Result<String, Error> {
    let found = blocking(move || command::program(language)).await?.display().to_string();
    if let Some(call) = call {
        try_call(call, Request::new(language, "cat"), policy, &found).await?;
    }
    Ok(found)
}

/// `found` is what is tried, in words.
async fn try_call(call: &Trial<'_>, request: Request, policy: &Policy, found: &str) -> Result<(), Error> {
    let outcome = call(request.policy(Policy { keep: false, entry: None, typed: false, ..policy.clone() })).await;
    let Some(error) = outcome.error else { return Ok(()) };
    let message = format!("{found} fails a trivial call: {error}\n{}", outcome.stderr);
    Err(Error { message: message.trim_end().into(), type_name: None, ..error })
}

fn check_temp_dir(Launcher { settings, confiner, .. }: &Launcher) -> Result<String, Error> {
    let temp_dir = &settings.places.temp;
    confiner
        .adopt(Sandbox::start(Spec { temp_dir: temp_dir.clone(), ..Spec::default() }).map_err(confine::explain)?)?;
    let no_exec =
        rustix::fs::statvfs(temp_dir).is_ok_and(|mount| mount.f_flag.contains(rustix::fs::StatVfsMountFlags::NOEXEC));
    let caveat = if no_exec { ", but mounted noexec, so programs in a scratch folder cannot run" } else { "" };
    Ok(format!("{} is writable{caveat}", temp_dir.display()))
}

fn check_sandbox(confiner: &Confiner, policy: &Policy, can_try: bool) -> Result<(String, Vec<Protection>), Error> {
    let layers = if can_try {
        confiner.start_and_try(&Confinement::new(policy, Granted::resolve(policy)?), &Needs::default())?.layers()
    } else {
        // Only a try shows whether namespaces work, and that takes a scratch folder.
        Layers { namespaces: false, ..confiner.layers(policy.sandbox)? }
    };
    if policy.sandbox == SandboxMode::Off {
        return Ok(("off: calls are not confined".into(), confine::protections(layers, policy)?));
    }
    let landlock = match (layers.landlock_abi, confiner.landlock_abi()) {
        (0, Ok(_)) => "Landlock is not asked for".into(),
        (0, Err(why)) => format!("no Landlock ({why})"),
        (abi, _) => format!("Landlock ABI {abi}"),
    };
    let namespaces = match (layers.namespaces, policy.sandbox, confiner.why_no_namespaces()) {
        (true, ..) => "namespaces".into(),
        (_, SandboxMode::Landlock, _) => "namespaces are not asked for".into(),
        (_, _, Some(why)) => format!("no namespaces ({why})"),
        (_, _, None) => "namespaces cannot be tried without a temp dir".into(),
    };
    let detail = format!("{landlock}; {namespaces}");
    if !layers.confine() {
        return Err(Error::unavailable(detail).with_hint("fix the temp dir, then check again"));
    }
    let detail = Vec::from_iter([detail].into_iter().chain(lacks::describe(layers)?)).join("; ");
    Ok((detail, confine::protections(layers, policy)?))
}
