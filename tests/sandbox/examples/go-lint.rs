//! Runs gofmt, `go vet` and `go test` in each Go module, installing Go first if need be.

use std::error::Error;
use std::path::Path;
use std::process::Command;

use kubebus_sandbox::tools;

const MODULES: [&str; 4] = ["shared/go", "examples/go", "tests/e2e/run", "tests/contenders/go"];

fn main() -> Result<(), Box<dyn Error>> {
    let root = String::from_utf8(tools::go()?.args(["env", "GOROOT"]).output()?.stdout)?;
    for module in MODULES {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(module);
        let mut gofmt = Command::new(Path::new(root.trim()).join("bin/gofmt"));
        let format = gofmt.args(["-d", "."]).current_dir(&source).output()?;
        if !format.status.success() || !format.stdout.is_empty() {
            eprint!("{}", String::from_utf8_lossy(&[format.stdout, format.stderr].concat()));
            return Err("gofmt failed".into());
        }
        for step in ["vet", "test"] {
            // It compiles every dependency, which is quicker unoptimised.
            let arguments = [step, "-gcflags=all=-N -l -dwarf=false", "./..."];
            if !tools::go()?.args(arguments).current_dir(&source).status()?.success() {
                return Err(format!("go {step} failed in {module}").into());
            }
        }
    }
    Ok(())
}
