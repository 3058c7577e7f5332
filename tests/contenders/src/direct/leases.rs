//! The most that any renewer could do: lease-renewer's PUT, with no watch, timer or claim.

use futures::future::try_join_all;
use k8s_openapi::{
    api::coordination::v1::Lease,
    apimachinery::pkg::apis::meta::v1::{ManagedFieldsEntry, MicroTime},
};
use kube::{Api, Client, ResourceExt};

use crate::Error;

async fn renew(api: &Api<Lease>, leases: &mut [Lease]) -> kube::Result<()> {
    loop {
        for lease in &mut *leases {
            lease.spec.get_or_insert_default().renew_time =
                Some(MicroTime(k8s_openapi::jiff::Timestamp::now()));
            lease.metadata.managed_fields = Some(vec![ManagedFieldsEntry::default()]);
            *lease = api.replace(&lease.name_any(), &Default::default(), lease).await?;
        }
    }
}

pub async fn run(concurrency: usize) -> Result<(), Error> {
    let api = Api::<Lease>::namespaced(Client::try_default().await?, "kube-node-lease");
    let mut leases = api.list(&Default::default()).await?.items;
    println!("loaded");
    let share = leases.len().div_ceil(concurrency.max(1)).max(1);
    try_join_all(leases.chunks_mut(share).map(|leases| renew(&api, leases))).await?;
    Ok(())
}
