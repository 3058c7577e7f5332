//! The layout of messages.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;

use super::rank::Rank;

/// How many groups a message spells out, over all kinds.
const GROUPS_SHOWN: usize = 3;
const NAMES_SHOWN: usize = 3;

/// What one object says.
pub(super) struct Source<'a> {
    pub kind: &'a str,
    pub name: &'a str,
    pub is_control_plane_machine: bool,
    pub rank: Rank,
    pub message: &'a str,
    pub since: Option<Timestamp>,
}

/// The sources of one kind that say the same thing.
struct Group<'a> {
    message: &'a str,
    rank: Rank,
    /// Oldest transition first.
    members: Vec<&'a Source<'a>>,
}

/// Sums up what `sources` say: the faults, or if there are none, the remarks. Groups of equal weight come in the
/// order in which the message `model` has them.
pub(super) fn aggregate(sources: &[Source], model: &str) -> String {
    let any_fault = sources.iter().any(|source| source.rank != Rank::Fine);
    let is_kept =
        |source: &&Source| if any_fault { source.rank != Rank::Fine } else { !source.message.is_empty() };
    let mut lines = Vec::new();
    let mut room = GROUPS_SHOWN;
    for (kind, groups) in groups_by_kind(sources.iter().filter(is_kept).collect(), model) {
        let (shown, hidden) = groups.split_at(room.min(groups.len()));
        room -= shown.len();
        lines.extend(shown.iter().map(|group| line(kind, group)));
        for (rank, what) in [
            (Rank::Issue, "other issues"),
            (Rank::Unknown, "status unknown"),
            (Rank::Fine, "additional info"),
        ] {
            let count =
                hidden.iter().filter(|group| group.rank == rank).map(|group| group.members.len()).sum();
            if count > 0 {
                lines.push(format!("And {count} {} with {what}", plural(kind, count)));
            }
        }
    }
    lines.join("\n")
}

/// Groups sources, and puts each kind's groups in the order of printing.
fn groups_by_kind<'a>(mut sources: Vec<&'a Source<'a>>, model: &str) -> BTreeMap<&'a str, Vec<Group<'a>>> {
    sources.sort_by_key(|source| (source.since, source.name));
    let mut ranks = HashMap::<&str, Rank>::new();
    let mut members = BTreeMap::<(&str, &str), Vec<&Source>>::new();
    for source in sources {
        let rank = ranks.entry(source.message).or_insert(source.rank);
        *rank = source.rank.min(*rank);
        members.entry((source.kind, source.message)).or_default().push(source);
    }
    let mut kinds = BTreeMap::<&str, Vec<Group>>::new();
    for ((kind, message), members) in members {
        kinds.entry(kind).or_default().push(Group { message, rank: ranks[message], members });
    }
    for (kind, groups) in &mut kinds {
        groups.sort_by_cached_key(|group @ Group { rank, members, .. }| {
            let place = if model.is_empty() { None } else { model.find(&line(kind, group)) };
            let names: Vec<_> = members.iter().map(|member| member.name).collect();
            let leads = members.iter().any(|member| member.is_control_plane_machine);
            (!leads, *rank, std::cmp::Reverse(members.len()), place.unwrap_or(usize::MAX), names.join(","))
        });
    }
    kinds
}

fn line(kind: &str, group: &Group) -> String {
    let mut members = group.members.clone();
    members.sort_by_key(|member| (!member.is_control_plane_machine, member.name));
    let names: Vec<_> = members.iter().map(|member| member.name).collect();
    format!("* {}:{}", subject(kind, &names), body(group.message))
}

/// `Machine a`, `Machines a, b` or `Machines a, b, c, ... (2 more)`.
pub(super) fn subject(kind: &str, names: &[&str]) -> String {
    let (shown, hidden) = names.split_at(names.len().min(NAMES_SHOWN));
    let more = if hidden.is_empty() { String::new() } else { format!(", ... ({} more)", hidden.len()) };
    format!("{} {}{more}", plural(kind, names.len()), shown.join(", "))
}

fn plural(kind: &str, count: usize) -> String {
    if count > 1 { format!("{kind}s") } else { kind.to_owned() }
}

/// Lays out a source's message to follow a colon.
pub(super) fn body(message: &str) -> String {
    if !message.contains('\n') && !is_bulleted(message) {
        return format!(" {message}");
    }
    let all_bulleted = message.split('\n').all(is_bulleted);
    let prefix = |line| match (all_bulleted, is_bulleted(line)) {
        (true, _) => "\n  ",
        (false, true) => "\n    ",
        (false, false) => "\n  * ",
    };
    message.split('\n').flat_map(|line| [prefix(line), line]).collect()
}

/// Whitespace is ASCII's here, as in Go's regular expressions.
fn is_bulleted(line: &str) -> bool {
    line.as_bytes().windows(2).any(|pair| pair[0] == b'*' && pair[1].is_ascii_whitespace())
}

#[cfg(test)]
mod tests {
    use super::body;

    #[test]
    fn a_body_is_indented_by_which_of_its_lines_are_bulleted() {
        for (message, expected) in [
            ("", " "),
            ("plain", " plain"),
            ("a*b, ends in *", " a*b, ends in *"),
            ("*\u{a0}not ASCII space", " *\u{a0}not ASCII space"),
            ("* one", "\n  * one"),
            ("2 *\t3", "\n  2 *\t3"),
            ("* one\n  * two", "\n  * one\n    * two"),
            ("head\n* item", "\n  * head\n    * item"),
            ("one\r\n", "\n  * one\r\n  * "),
        ] {
            assert_eq!(body(message), expected, "{message:?}");
        }
    }
}
