//! pps-reconciler. Each test starts one sandbox and runs its scenarios there, a namespace each.

mod admission;
mod faults;
mod generation;
mod lag;
mod records;
mod rig;
mod scheduling;
mod space;
mod upstream;

use self::rig::Rig;

#[tokio::test(flavor = "multi_thread")]
async fn records_generation_and_admission_follow_current_state() {
    let rig = Rig::start(crate::sandbox()).await;
    rig.install_own_crd().await;
    rig.install_custom_kind("ShardSet", false).await;
    rig.whitelist(&["ShardSet"]).await;
    tokio::join!(
        Box::pin(records::all(&rig)),
        Box::pin(generation::all(&rig)),
        Box::pin(admission::all(&rig))
    );
    Box::pin(generation::the_whitelist_is_followed_live(&rig)).await;
}
