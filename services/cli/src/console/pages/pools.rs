//! Pools, and their leaders.

use std::sync::Arc;

use axum::{extract::State, response::Response};
use maud::html;

use super::{
    Frame,
    parts::{table, text},
};
use crate::console::Console;

pub(in crate::console) async fn page(State(console): State<Arc<Console>>) -> Response {
    let frame = Frame::new(&console);
    let list = frame.with_view(|view| {
        if view.snapshot.pools.is_empty() {
            return html! { p.empty { "No pool has a candidate. " code { "kubebus lead POOL -- COMMAND" } " stands for one." } };
        }
        let rows = html! {
            @for pool in &view.snapshot.pools {
                tr {
                    td.name { strong { (text(&pool.pool)) } }
                    td { (text(&pool.version)) }
                    td {
                        @if pool.leader.is_empty() { span.chip.warning { "none" } } @else { span.chip.ok { (text(&pool.leader)) } }
                        @if !pool.problem.is_empty() { p.refusal { (text(&pool.problem)) } }
                    }
                    td.number { @if let Some(term) = pool.term { (term) } }
                    td { (text(Vec::from_iter(pool.candidates.iter().filter(|id| **id != pool.leader).map(String::as_str)).join(", "))) }
                    td { (text(&pool.lease)) }
                }
            }
        };
        table(&["Pool", "Version", "Leader", "#Term", "Standbys", "Lease"], rows)
    });
    frame.page("/pools", "Pools", html! { h1 { "Pools" } div #pools data-live { (list) } })
}
