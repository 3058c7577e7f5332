//! Under libFuzzer, runs the target that `FUZZ_TARGET` names. Otherwise writes each target's seeds into a
//! folder of its name.

#![cfg_attr(feature = "libfuzzer", no_main)]
#![allow(clippy::expect_used, reason = "a panic is how a run fails")]

use kubebus_fuzz::TARGETS;

#[cfg(feature = "libfuzzer")]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    static CHECK: std::sync::LazyLock<fn(&[u8]) -> bool> = std::sync::LazyLock::new(|| {
        let name = std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET");
        TARGETS.iter().find(|target| target.name == name).expect("a target of that name").check
    });
    CHECK(bytes);
});

#[cfg(not(feature = "libfuzzer"))]
fn main() -> std::io::Result<()> {
    let corpus = std::path::PathBuf::from(std::env::args_os().nth(1).expect("a folder for the seeds"));
    for target in TARGETS {
        let folder = corpus.join(target.name);
        std::fs::create_dir_all(&folder)?;
        for (number, seed) in (target.seeds)().iter().enumerate() {
            std::fs::write(folder.join(format!("seed-{number}")), seed)?;
        }
    }
    Ok(())
}
