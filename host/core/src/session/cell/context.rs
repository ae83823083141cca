//! A kept interpreter, and the turns that its cells take.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use tokio_util::sync::CancellationToken;

use super::interpreter::Interpreter;
use super::run::{Execution, Place};
use super::{Cell, RunningCell};
use crate::session::FileKind;
use crate::session::sandbox::Inside;
use crate::{Error, Language, lock, new_id};

const MAX_CONTEXTS: usize = 16;

/// One sandbox's contexts, oldest first.
#[derive(Default)]
pub(in crate::session) struct Contexts(Vec<Arc<Shared>>);

pub(super) struct Shared {
    id: String,
    pub(super) language: Language,
    pub(super) folder: PathBuf,
    is_default: bool,
    /// Whoever holds it has the turn.
    pub(super) interpreter: Arc<tokio::sync::Mutex<Option<Interpreter>>>,
    /// Cancelled to kill the interpreter under the cells that have been given so far. None once it is closed.
    pub(super) life: Mutex<Option<CancellationToken>>,
    /// If the last cell's reply says that the state is lost, whether its caller has read it.
    pub(super) loss_was_read: Mutex<Option<Arc<AtomicBool>>>,
}

impl Contexts {
    pub(in crate::session) fn any_is_busy(&self) -> bool {
        // Each cell that has the turn, or waits for it, holds a clone.
        self.0.iter().any(|context| Arc::strong_count(&context.interpreter) > 1)
    }

    pub(in crate::session) fn clear(&mut self) {
        self.0.clear();
    }

    fn add(&mut self, language: Language, folder: PathBuf, is_default: bool) -> Result<Arc<Shared>, Error> {
        if !is_default && self.0.len() >= MAX_CONTEXTS {
            return Err(
                Error::overloaded(format!("a sandbox may have {MAX_CONTEXTS} contexts")).with_hint("remove one")
            );
        }
        let life = Mutex::new(Some(CancellationToken::new()));
        let shared = Arc::new(Shared {
            id: new_id(),
            language,
            folder,
            is_default,
            interpreter: Arc::default(),
            life,
            loss_was_read: Mutex::default(),
        });
        self.0.push(shared.clone());
        Ok(shared)
    }
}

/// An interpreter in a [`Sandbox`](crate::session::Sandbox), with variables of its own. Clones share it.
#[derive(Clone)]
pub struct Context {
    pub(super) inside: Arc<Inside>,
    pub(super) shared: Arc<Shared>,
}

/// Fails for a language that has no cells.
pub(super) fn check_language(language: Language) -> Result<Language, Error> {
    if language.runs_as().interpreter().is_some() {
        return Ok(language.runs_as());
    }
    Err(Error::invalid_request(format!("a cell cannot be in {language}: use python, node or typescript")))
}

impl Context {
    pub(in crate::session) fn default_of(inside: &Arc<Inside>, language: Language) -> Result<Self, Error> {
        let language = check_language(language)?;
        inside.admit()?;
        inside.interpreter(language)?;
        let mut contexts = lock(&inside.contexts);
        let shared = match contexts.0.iter().find(|it| it.is_default && it.language == language) {
            Some(shared) => shared.clone(),
            None => contexts.add(language, inside.folder.clone(), true)?,
        };
        Ok(Self { inside: inside.clone(), shared })
    }

    pub(in crate::session) async fn create(
        inside: &Arc<Inside>,
        language: Language,
        folder: Option<&str>,
    ) -> Result<Self, Error> {
        inside.interpreter(check_language(language)?)?;
        let folder = inside.resolve(folder.unwrap_or_default())?;
        if inside.stat(&folder).await?.kind != FileKind::Folder {
            return Err(
                Error::invalid_request(format!("{} is not a folder", folder.display())).with_type("NotADirectory")
            );
        }
        let shared = lock(&inside.contexts).add(language, folder, false)?;
        Ok(Self { inside: inside.clone(), shared })
    }

    pub(in crate::session) fn all_of(inside: &Arc<Inside>) -> Vec<Self> {
        lock(&inside.contexts).0.iter().map(|shared| Self { inside: inside.clone(), shared: shared.clone() }).collect()
    }

    /// A random name.
    pub fn id(&self) -> &str {
        &self.shared.id
    }

    /// The language that it was made for.
    pub fn language(&self) -> Language {
        self.shared.language
    }

    /// The folder in which its interpreter starts.
    pub fn folder(&self) -> &Path {
        &self.shared.folder
    }

    /// Admits a cell and records it. It runs once the cells before it have ended and it has a slot.
    pub async fn start_cell(&self, cell: Cell) -> Result<RunningCell, Error> {
        Execution::start(self, cell, Place::default()).await
    }

    /// Starts the interpreter now, unless it runs already, so that the first cell need not wait for it.
    pub async fn warm(&self) -> Result<(), Error> {
        self.inside.admit()?;
        if let Ok(mut interpreter) = self.shared.interpreter.try_lock()
            && interpreter.is_none()
        {
            *interpreter = Some(Interpreter::start(&self.inside, self.language().runs_as(), self.folder()).await?);
        }
        Ok(())
    }

    /// Kills the interpreter, and ends the cells that run or wait. The next cell starts a new one.
    pub async fn restart(&self) {
        let life = lock(&self.shared.life).as_mut().map(std::mem::take);
        self.kill(life).await;
    }

    /// As [`Self::restart`], and the context takes no further cells.
    pub async fn close(&self) {
        lock(&self.inside.contexts).0.retain(|other| !Arc::ptr_eq(other, &self.shared));
        let life = lock(&self.shared.life).take();
        self.kill(life).await;
    }

    async fn kill(&self, life: Option<CancellationToken>) {
        let Some(life) = life else { return };
        life.cancel();
        lock(&self.shared.loss_was_read).take();
        // In a task, so that it is done even if the caller leaves.
        let turn = self.shared.interpreter.clone().lock_owned();
        let _ = tokio::spawn(async move { *turn.await = None }).await;
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Context").field("id", &self.id()).field("language", &self.language()).finish_non_exhaustive()
    }
}
