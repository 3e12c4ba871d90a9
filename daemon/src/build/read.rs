//! Shows templates and their logs.

use std::sync::Arc;

use blastwall_protocol::rest::{self, BuildEvent, Page, TemplateSource, TemplateState};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::Builds;
use super::order::{is_derived, may_use_images};
use crate::id::Id;
use crate::logbook::Logbook;
use crate::sandbox::{Caller, Error, Result, Scope, check, view};
use crate::store::{Paging, TemplateRecord};
use crate::template::{self, BUILT_IN, BuiltIn};

impl Builds {
    /// By id or name. A name means its ready template, or else its latest build.
    pub async fn inspect(&self, caller: &Caller, reference: &str) -> Result<rest::Template> {
        if caller.has(Scope::Read) || caller.has(Scope::Templates) {
            return self.look_up(caller, reference).await;
        }
        // Whoever may ask for an image may see what has come of that, and learns nothing else.
        may_use_images(caller).or_else(|_| caller.need(Scope::Read))?;
        let found = self.look_up(caller, reference).await.ok();
        let image = |it: &rest::Template| {
            is_derived(&it.name)
                && matches!(it.source, TemplateSource::Image | TemplateSource::Archive)
        };
        found.filter(image).ok_or(Error::ScopeMissing(Scope::Read))
    }

    /// Newest first, and the built-in ones last.
    pub async fn list(
        &self,
        caller: &Caller,
        all: bool,
        paging: Paging,
    ) -> Result<Page<rest::Template>> {
        caller.need(Scope::Templates).or_else(|_| caller.need(Scope::Read))?;
        let records = self.service.store.templates(&caller.tenant, all, view::one_more(paging));
        let mut page = view::page(records.await?, paging, |record| record.id, view);
        if page.next_cursor.is_none() {
            page.items.extend(BUILT_IN.iter().map(|built_in| self.built_in(caller, built_in)));
        }
        Ok(page)
    }

    /// The log after its first `skip` lines, to its end. A name means its latest build.
    pub async fn follow(
        self: &Arc<Self>,
        caller: &Caller,
        reference: &str,
        skip: u64,
    ) -> Result<BoxStream<'static, Result<BuildEvent>>> {
        self.inspect(caller, reference).await?;
        // A build is stored a moment before it is pending, within one turn.
        let _turn = self.service.turn_for("templates", &caller.tenant).await;
        let records = self.service.store.templates_called(&caller.tenant, reference).await?;
        let id = records.first().map(|record| record.id);
        if let Some(id) = id {
            self.fetch_log(id).await?;
        }
        let lines = id.map(|id| self.lines(id, skip));
        let (this, caller) = (self.clone(), caller.clone());
        let reference = id.map_or(reference.to_owned(), |id| id.to_string());
        let end = async move {
            let template = this.look_up(&caller, &reference).await?;
            if template.state.is_pending() {
                return Err(Error::ShuttingDown);
            }
            Ok(BuildEvent::End { template: template.into() })
        };
        Ok(futures::stream::iter(lines).flatten().chain(futures::stream::once(end)).boxed())
    }

    /// Ends once the build has.
    pub(super) fn lines(&self, id: Id, skip: u64) -> BoxStream<'static, Result<BuildEvent>> {
        let lines = match self.pending.lock().get(&id) {
            Some(build) => build.log.book.follow::<BuildEvent>(skip).boxed(),
            None => Logbook::read::<BuildEvent>(self.log_path(id), skip).boxed(),
        };
        lines.map_err(|error| Error::Internal(error.into())).boxed()
    }

    pub(super) async fn look_up(&self, caller: &Caller, reference: &str) -> Result<rest::Template> {
        if let Some(built_in) = BuiltIn::named(reference) {
            return Ok(self.built_in(caller, built_in));
        }
        let record = self.record(&caller.tenant, reference).await?;
        record.map(view).ok_or_else(|| self.service.no_template(caller, reference))
    }

    pub(super) async fn record(
        &self,
        tenant: &str,
        reference: &str,
    ) -> Result<Option<TemplateRecord>> {
        let records = self.service.store.templates_called(tenant, reference).await?;
        Ok(records.into_iter().min_by_key(|record| record.state != TemplateState::Ready))
    }

    /// At least one, for a request to change.
    pub(super) async fn own_records(
        &self,
        caller: &Caller,
        reference: &str,
    ) -> Result<Vec<TemplateRecord>> {
        check::require(BuiltIn::named(reference).is_none(), || {
            format!("`{reference}` is built in")
        })?;
        let _turn = self.service.turn_for("templates", &caller.tenant).await;
        let records = self.service.store.templates_called(&caller.tenant, reference).await?;
        if records.is_empty() {
            return Err(self.service.no_template(caller, reference));
        }
        Ok(records)
    }

    fn built_in(&self, caller: &Caller, built_in: &BuiltIn) -> rest::Template {
        let (name, commands) = (built_in.name, (built_in.commands)());
        let template = self.service.templates.get(&caller.tenant, name);
        rest::Template {
            id: name.into(),
            name: name.into(),
            state: TemplateState::Ready,
            source: TemplateSource::BuiltIn,
            reference: None,
            image_digest: None,
            digest: template.as_ref().map(|template| template.digest()),
            config: built_in.config(),
            start: commands.start,
            ready: commands.ready,
            after_clone: commands.after_clone,
            size_bytes: template.map(|template| template.root().bytes),
            created_at: None,
            finished_at: None,
            failure: None,
        }
    }
}

pub(super) fn view(record: TemplateRecord) -> rest::Template {
    let TemplateRecord { root, config, commands, .. } = record;
    rest::Template {
        id: record.id.into(),
        name: record.name,
        state: record.state,
        source: record.source,
        reference: record.reference,
        image_digest: record.image_digest,
        digest: root.as_ref().map(|root| template::digest(root, &config, &commands)),
        config,
        start: commands.start,
        ready: commands.ready,
        after_clone: commands.after_clone,
        size_bytes: root.map(|root| root.bytes),
        created_at: Some(record.created_at),
        finished_at: record.finished_at,
        failure: record.failure,
    }
}
