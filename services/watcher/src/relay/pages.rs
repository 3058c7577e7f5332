//! The pages of a listing. The next one is fetched while the last is being published.

use kubebus_bus::Task;
use kubebus_kube::Failure;
use tokio::{sync::mpsc, time::sleep};

use super::machine::page_retry;
use crate::source::{Page, Pager, Source};

pub(super) struct Pages {
    fetched: mpsc::Receiver<Result<Page, Failure>>,
    _fetcher: Task,
}

impl Pages {
    pub fn of(source: &Source) -> Self {
        let (sender, fetched) = mpsc::channel(1);
        Self { fetched, _fetcher: Task::spawn("listing", fetch(source.clone(), sender)) }
    }

    /// Nothing comes after the last page, or after a failure.
    pub async fn next(&mut self) -> Result<Page, Failure> {
        self.fetched.recv().await.unwrap_or_else(|| Err(Failure::garbled("the listing has ended")))
    }
}

async fn fetch(source: Source, pages: mpsc::Sender<Result<Page, Failure>>) {
    let mut pager = Pager::new(&source);
    let mut is_first = true;
    // Room is taken before a page is asked for, so at most one converted page waits.
    while let Ok(room) = pages.reserve().await {
        let page = if is_first { pager.next().await } else { later_page(&source, &mut pager).await };
        is_first = false;
        let has_more = page.as_ref().is_ok_and(|page| !page.is_last);
        room.send(page);
        if !has_more {
            break;
        }
    }
}

/// Asks again for a page that fails, so that the earlier pages are not lost.
async fn later_page(source: &Source, pager: &mut Pager<'_>) -> Result<Page, Failure> {
    let mut failures = 0;
    loop {
        let failure = match pager.next().await {
            Ok(page) => return Ok(page),
            Err(failure) => failure,
        };
        failures += 1;
        let Some(wait) = page_retry(&failure, failures) else { return Err(failure) };
        tracing::info!(feed = %source.feed, "asking for a page again in {wait:.1?}: {failure}");
        sleep(wait).await;
    }
}
