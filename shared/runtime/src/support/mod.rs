//! What only some of the built-in workers need. The rest of the runtime does not use it.

mod nodes;
mod survey;

pub use nodes::NodeSelection;
pub use survey::Survey;
