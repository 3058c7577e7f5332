//! A worker's validating and mutating functions, as two admission webhooks.

use std::{
    collections::BTreeSet,
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
};

use futures::{FutureExt, future::BoxFuture};
use kubebus_protocol::{Feed, Target};
use kubebus_webhook::{Admission, Refusal, Request};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{grants::Grants, worker::Worker};
use crate::model::{Kind, json::edited};

/// Judges a request, and may edit the object that it is given.
type Judge = Box<dyn Fn(&Request, &mut Value) -> BoxFuture<'static, Result<(), Refusal>> + Send + Sync>;

fn at_once(judge: impl Fn(&Request, &mut Value) -> Result<(), Refusal> + Send + Sync + 'static) -> Judge {
    Box::new(move |request, object| std::future::ready(judge(request, object)).boxed())
}

#[derive(Default)]
pub(crate) struct Hooks {
    mutating: Vec<(Feed, Judge)>,
    pub validating: Vec<(Feed, Judge)>,
}

impl Worker {
    /// Has `check` judge each object of a kind that is created or updated. It gets the object and, for an
    /// update, its earlier state if that decodes. An error refuses the request with that text.
    ///
    /// An update that changes only the finalizers or the owners is not judged, so that an object which has become
    /// invalid can still be deleted. [`Program`](crate::Program) serves the webhook.
    pub fn validate<K: Kind + DeserializeOwned, E: Display>(
        &mut self,
        check: impl Fn(&K, Option<&K>) -> Result<(), E> + Send + Sync + 'static,
    ) {
        let judge = move |request: &Request, _: &mut Value| {
            // An object that no longer decodes must stay open to being mended.
            check(&request.read()?, request.read_old().ok().flatten().as_ref())
                .map_err(|why| Refusal::Invalid(why.to_string()))
        };
        self.hooks.validating.push((self.grants.feed_of::<K>(), at_once(judge)));
    }

    /// Has `edit` change each object of a kind that is created or updated, with the same exception as
    /// [`Self::validate`]. Fields that `K` does not know are kept.
    pub fn mutate<K: Kind + DeserializeOwned + Serialize>(
        &mut self,
        edit: impl Fn(&mut K) + Send + Sync + 'static,
    ) {
        let judge = move |_: &Request, whole: &mut Value| {
            let invalid = |error: &dyn Display| Refusal::Invalid(error.to_string());
            let json = |object: &K| serde_json::to_value(object).map_err(|error| invalid(&error));
            let mut object: K = serde_path_to_error::deserialize(&*whole).map_err(|error| invalid(&error))?;
            let before = json(&object)?;
            edit(&mut object);
            *whole = edited(whole, &before, &json(&object)?);
            Ok(())
        };
        self.hooks.mutating.push((self.grants.feed_of::<K>(), at_once(judge)));
    }
}

/// An object less what its deletion changes.
fn substance(object: &Value) -> Value {
    let mut object = object.clone();
    json_patch::merge(
        &mut object,
        &json!({"metadata": {"finalizers": null, "ownerReferences": null, "managedFields": null}}),
    );
    object
}

/// The object as the hooks of its kind leave it.
async fn run(hooks: &[(Feed, Judge)], request: &Request) -> Result<Value, Refusal> {
    let mut object = request.object.clone();
    if request.sub_resource.is_empty() && substance(&object) != substance(&request.old_object) {
        let target = Target::of(&object);
        for (_, judge) in hooks.iter().filter(|(feed, _)| feed.kind_name() == target.kind_name()) {
            catch_unwind(AssertUnwindSafe(|| judge(request, &mut object)))
                .map_err(|_| Refusal::Unknown("the worker panicked, as its log says".into()))?
                .await?;
        }
    }
    Ok(object)
}

impl Admission for Hooks {
    const MUTATE_PATH: &str = "/mutate";
    const VALIDATE_PATH: &str = "/validate";

    async fn mutate(&self, request: &Request) -> Result<Option<Value>, Refusal> {
        Ok(Some(run(&self.mutating, request).await?).filter(|object| *object != request.object))
    }

    async fn validate(&self, request: &Request) -> Result<(), Refusal> {
        run(&self.validating, request).await.map(drop)
    }
}

impl Hooks {
    pub(super) fn is_empty(&self) -> bool {
        self.mutating.is_empty() && self.validating.is_empty()
    }

    /// The chart's `mutatingWebhooks` and `validatingWebhooks`.
    pub(super) fn registrations(&self, worker: &str, grants: &Grants) -> [Vec<Value>; 2] {
        [(&self.mutating, Self::MUTATE_PATH), (&self.validating, Self::VALIDATE_PATH)].map(|(hooks, path)| {
            let rule = |feed: &Feed| {
                let version = if feed.version.is_empty() { "*" } else { &feed.version };
                let resources = [grants.plural(&feed.group, &feed.kind)];
                json!({"operations": ["CREATE", "UPDATE"], "apiGroups": [feed.group], "apiVersions": [version], "resources": resources})
            };
            let rules = Vec::from_iter(BTreeSet::from_iter(hooks.iter().map(|(feed, _)| feed)).into_iter().map(rule));
            let name = format!("{}.{worker}.kubebus.io", path.trim_start_matches('/'));
            Vec::from_iter((!rules.is_empty()).then(|| json!({"name": name, "path": path, "rules": rules})))
        })
    }
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;

    use super::*;

    #[derive(serde::Deserialize, Serialize)]
    struct Box {
        size: u8,
    }

    impl Kind for Box {
        fn feed() -> Feed {
            Feed::new("example.com/v1", "Box")
        }
    }

    fn hooks() -> Hooks {
        let mut worker = Worker::new("w", "1");
        worker.mutate(|it: &mut Box| it.size = 10 / it.size);
        worker.validate(|new: &Box, old| match old {
            Some(old) if new.size < old.size => Err("a box cannot shrink"),
            _ if new.size > 5 => Err("too large"),
            _ => Ok(()),
        });
        worker.hooks
    }

    fn object(size: impl Serialize) -> Value {
        json!({"apiVersion": "example.com/v1", "kind": "Box", "metadata": {}, "size": size, "colour": "red"})
    }

    fn request(object: Value, old: Value) -> Request {
        let operation = if old.is_null() { "CREATE" } else { "UPDATE" };
        serde_json::from_value(
            json!({"uid": "u", "operation": operation, "object": object, "oldObject": old}),
        )
        .unwrap()
    }

    #[test]
    fn a_mutation_keeps_unknown_fields_and_a_panic_is_a_refusal() {
        let mutate = |size: u8| block_on(hooks().mutate(&request(object(size), Value::Null)));
        assert_eq!(mutate(2), Ok(Some(object(5))));
        assert_eq!(mutate(3), Ok(None));
        assert!(matches!(mutate(0), Err(Refusal::Unknown(_))));
    }

    #[test]
    fn an_invalid_object_is_refused_but_can_lose_its_finalizer() {
        let validate = |new, old| block_on(hooks().validate(&request(new, old)));
        assert_eq!(validate(object(1), object(2)), Err(Refusal::Invalid("a box cannot shrink".into())));
        let Err(Refusal::Invalid(why)) = validate(object("big"), Value::Null) else {
            panic!("it is allowed")
        };
        assert!(why.contains("no valid Box: size: invalid type"), "{why}");
        assert_eq!(
            validate(object(1), object("big")),
            Ok(()),
            "an object that does not decode can be mended"
        );
        let mut old = object(9);
        old["metadata"]["finalizers"] = json!(["a/b"]);
        assert_eq!(validate(object(9), old), Ok(()));
    }
}
