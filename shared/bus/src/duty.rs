//! Sharing requests among a service's replicas, leaving out those that cannot answer them.
//!
//! A replica is *on duty* unless it is cold while another is not. So the last replica always answers, if only
//! with the reason that it cannot do the work.

use std::convert::Infallible;

use async_nats::{Message, Subscriber};
use futures::StreamExt;
use tokio::sync::watch;

use crate::{Bus, Error, Member, Roster, View};

/// This replica's share of the requests on one subject. It gets none while the replica is off duty.
pub struct Share {
    bus: Bus,
    subject: String,
    subscriber: Option<Subscriber>,
    /// Whether the subscriber only has to deliver what NATS had already sent here.
    draining: bool,
    on_duty: watch::Receiver<bool>,
}

impl Bus {
    /// Joins the queue group of this connection's identity, in which NATS gives each request to one replica.
    pub async fn share(&self, subject: String) -> Result<Share, Error> {
        let on_duty = self.duty().subscribe();
        let mut share = Share { bus: self.clone(), subject, subscriber: None, draining: false, on_duty };
        share.follow_duty().await?;
        Ok(share)
    }

    /// Completes when this replica is off duty.
    pub async fn off_duty(&self) {
        _ = self.duty().subscribe().wait_for(|on_duty| !on_duty).await;
    }
}

impl Share {
    /// The next request, or `None` if the connection is closed for good. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Option<Message> {
        loop {
            self.follow_duty().await.ok()?;
            let Some(subscriber) = &mut self.subscriber else {
                self.on_duty.changed().await.ok()?;
                continue;
            };
            tokio::select! {
                biased;
                message = subscriber.next() => match message {
                    Some(message) => return Some(message),
                    None => self.subscriber = None,
                },
                _ = self.on_duty.changed() => {}
            }
        }
    }

    /// Leaves the queue group, and gives the requests that NATS had already sent here.
    pub async fn finish(mut self) -> impl futures::Stream<Item = Message> {
        _ = self.drain().await;
        futures::stream::iter(self.subscriber).flatten()
    }

    async fn follow_duty(&mut self) -> Result<(), Error> {
        if !*self.on_duty.borrow_and_update() {
            return self.drain().await;
        }
        if self.subscriber.is_none() {
            let joining =
                self.bus.client().queue_subscribe(self.subject.clone(), self.bus.identity().to_string());
            self.subscriber = Some(joining.await.map_err(Error::nats)?);
            self.draining = false;
        }
        Ok(())
    }

    async fn drain(&mut self) -> Result<(), Error> {
        if let Some(subscriber) = self.subscriber.as_mut().filter(|_| !self.draining) {
            subscriber.drain().await.map_err(Error::nats)?;
            self.draining = true;
        }
        Ok(())
    }
}

fn is_on_duty(view: &View, me: &str, cold: bool) -> bool {
    !cold || view.active().all(|(id, seen)| id == me || seen.entry.cold)
}

impl Member {
    /// Takes the member's connection off duty and back on, as it and the others in `roster` turn cold and warm.
    pub async fn keep_duty(&self, roster: &Roster) -> Infallible {
        let mut view = roster.view();
        let mut cold = self.coldness();
        loop {
            let me = self.standing().borrow().id.clone();
            let on_duty = is_on_duty(&view.borrow_and_update(), &me, *cold.borrow_and_update());
            self.bucket().bus().duty().send_if_modified(|was| std::mem::replace(was, on_duty) != on_duty);
            tokio::select! {
                _ = view.changed() => {}
                _ = cold.changed() => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::roster::tests::view;

    #[test]
    fn a_replica_is_off_duty_only_if_it_is_cold_and_a_live_one_is_not() {
        let beside =
            |other, cold| is_on_duty(&view(&[("member.me", json!({})), ("member.other", other)]), "me", cold);
        assert!(!beside(json!({}), true));
        assert!(beside(json!({}), false));
        assert!(beside(json!({"cold": true}), true));
        assert!(beside(json!({"state": "revoked"}), true));
    }
}
