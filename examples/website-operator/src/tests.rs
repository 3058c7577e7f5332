use kubebus_runtime::testing::Offline;
use serde_json::json;

/// The operator, with one Website and no server.
fn shop() -> Offline {
    let (worker, decide) = super::operator();
    let mut test = Offline::new(worker, decide);
    test.add_yaml(include_str!("../website.yaml")).unwrap();
    test
}

#[test]
fn the_pages_go_into_a_config_map() {
    let plan = shop().pass("default/shop").unwrap();
    assert_eq!(plan.child("ConfigMap", "shop").unwrap()["data"]["index.html"], "Welcome");
}

#[test]
fn a_site_that_is_no_longer_exposed_loses_its_service() {
    let mut test = shop();
    test.settle().unwrap();
    assert!(test.get("Service", "default/shop").is_some());

    test.patch("Website", "default/shop", json!({"spec": {"expose": false}})).unwrap();
    test.settle().unwrap();
    assert!(test.get("Service", "default/shop").is_none());
}

#[test]
fn a_site_is_ready_when_its_pods_are() {
    let mut test = shop();
    test.settle().unwrap();
    test.patch("Deployment", "default/shop", json!({"status": {"readyReplicas": 2}})).unwrap();
    let writes = test.settle().unwrap();
    assert_eq!(writes.len(), 1, "only the status is written");

    let site = test.get("Website", "default/shop").unwrap();
    let ready = &site["status"]["conditions"][0];
    assert_eq!((&ready["type"], &ready["status"]), (&json!("Ready"), &json!("True")));
}
