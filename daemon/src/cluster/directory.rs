//! The nodes as of one beat, and the choice among them. Choosing asks no database, and looks at
//! a few nodes however many there are, unless all of those are full.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use blastwall_protocol::rest::NodeState;

use crate::config::Shape;
use crate::id::{random, sha256};
use crate::snapshot::Platform;
use crate::store::{NodeRecord, NodeRow, Phase};

/// A node that has missed a few beats gets nothing new, long before its lease runs out.
const PRESENT_MS: i64 = 8000;
const SAMPLE: usize = 4;

pub struct Node {
    pub id: String,
    pub record: NodeRecord,
    pub silent_ms: i64,
    pub lost: bool,
    /// This node has failed to connect to it since the beat.
    pub(super) unconnected: AtomicBool,
    /// What this node has sent there since the beat.
    sent: AtomicU64,
    sent_mib: AtomicU64,
    sent_runs: AtomicU64,
}

#[derive(Default)]
pub struct Directory {
    /// In the order of their ids.
    nodes: Vec<Arc<Node>>,
    open: Vec<Arc<Node>>,
    warm: HashMap<(String, Shape), Vec<Arc<Node>>>,
}

/// What a sandbox asks of its node.
#[derive(Clone, Copy)]
pub struct Need<'a> {
    pub shape: Shape,
    /// The pool that could serve it.
    pub template: Option<&'a str>,
    /// What its memory was saved on.
    pub platform: Option<&'a Platform>,
}

impl From<NodeRow> for Node {
    fn from(NodeRow { id, silent_ms, lost, record, .. }: NodeRow) -> Self {
        let (unconnected, sent, sent_mib, sent_runs) = Default::default();
        Self { id, record, silent_ms, lost, unconnected, sent, sent_mib, sent_runs }
    }
}

impl Node {
    /// This node, which needs no beat to know how it is.
    pub fn here(id: &str, record: NodeRecord) -> Self {
        NodeRow { id: id.into(), beats: 0, silent_ms: 0, lost: false, record }.into()
    }

    pub fn state(&self) -> NodeState {
        match self.told_state() {
            NodeState::Ready | NodeState::Draining if self.unconnected.load(Relaxed) => {
                NodeState::Silent
            }
            state => state,
        }
    }

    /// By the database alone.
    fn told_state(&self) -> NodeState {
        match self.record.phase {
            Phase::Stopped => NodeState::Stopped,
            _ if self.lost => NodeState::Lost,
            _ if self.silent_ms > PRESENT_MS => NodeState::Silent,
            Phase::Starting => NodeState::Starting,
            Phase::Ready => NodeState::Ready,
            Phase::Draining => NodeState::Draining,
        }
    }

    pub fn is_present(&self) -> bool {
        self.state() == NodeState::Starting || self.is_serving()
    }

    pub fn is_serving(&self) -> bool {
        matches!(self.state(), NodeState::Ready | NodeState::Draining)
    }

    pub fn is_open(&self) -> bool {
        self.state() == NodeState::Ready
    }

    pub fn can_restore(&self, Platform { vmm, host }: &Platform) -> bool {
        let NodeRecord { hosts, builds, .. } = &self.record;
        self.record.vmm == vmm.kind
            && hosts.get(vmm.kind.name()) == Some(host)
            && builds.contains(&vmm.digest)
    }

    fn suits(&self, need: Need) -> bool {
        self.is_open() && need.platform.is_none_or(|platform| self.can_restore(platform))
    }

    fn free_mib(&self) -> u64 {
        self.record.vacancy.free_memory_mib.saturating_sub(self.sent_mib.load(Relaxed))
    }

    pub fn fits(&self, need: Need) -> bool {
        self.suits(need)
            && self.record.vacancy.free_sandboxes > self.sent.load(Relaxed)
            && self.free_mib() >= need.shape.memory_mib.into()
    }

    fn is_warm(&self, need: Need) -> bool {
        self.record.vacancy.warm.iter().any(|(template, shape, idle)| {
            (Some(template.as_str()), *shape) == (need.template, need.shape)
                && *idle > self.sent.load(Relaxed)
        })
    }

    fn free_runs(&self) -> i64 {
        self.record.vacancy.free_runs - self.sent_runs.load(Relaxed).cast_signed()
    }
}

impl Directory {
    pub fn new(rows: Vec<NodeRow>) -> Self {
        let nodes: Vec<_> = rows.into_iter().map(|row| Arc::new(Node::from(row))).collect();
        let open: Vec<_> = nodes.iter().filter(|node| node.is_open()).cloned().collect();
        let mut warm = HashMap::<_, Vec<_>>::new();
        for node in &open {
            for (template, shape, _) in node.record.vacancy.warm.iter().filter(|pool| pool.2 > 0) {
                warm.entry((template.clone(), *shape)).or_default().push(node.clone());
            }
        }
        Self { nodes, open, warm }
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.nodes.iter()
    }

    pub fn get(&self, id: &str) -> Option<&Arc<Node>> {
        Some(&self.nodes[self.nodes.binary_search_by_key(&id, |node| &node.id).ok()?])
    }

    /// By name or id. Of several with one name, the last to have been heard from.
    pub fn named(&self, name: &str) -> Option<&Arc<Node>> {
        let named = self.nodes().filter(|node| node.id == name || node.record.name == name);
        named.min_by_key(|node| node.silent_ms)
    }

    pub fn leader(&self) -> Option<&Arc<Node>> {
        // One that only this node cannot reach still leads.
        self.nodes()
            .find(|node| matches!(node.told_state(), NodeState::Ready | NodeState::Draining))
    }

    /// The same on every node, for as long as that one is open.
    pub fn home_of(&self, subject: &[u8]) -> Option<&Arc<Node>> {
        self.open
            .iter()
            .filter(|node| node.is_open())
            .max_by_key(|node| sha256(&[subject, node.id.as_bytes()].concat()))
    }

    /// Where a sandbox should go, unless that is `here`: to a warm machine, else to the most free
    /// memory, else to a queue.
    pub fn place(&self, here: &Node, need: Need) -> Option<Arc<Node>> {
        if here.fits(need) && here.is_warm(need) {
            return None;
        }
        let best = |nodes: &mut dyn Iterator<Item = &Arc<Node>>, wanted: &dyn Fn(&Node) -> bool| {
            let others = nodes.filter(|node| node.id != here.id && wanted(node));
            others.max_by_key(|node| node.free_mib()).cloned()
        };
        let pool = need.template.and_then(|name| self.warm.get(&(name.into(), need.shape)));
        let pool = pool.map_or(&[][..], Vec::as_slice);
        let fits = |node: &Node| node.fits(need);
        let chosen =
            best(&mut sample(pool), &|node| fits(node) && node.is_warm(need)).or_else(|| {
                let roomiest = best(&mut sample(&self.open), &fits);
                if here.fits(need) {
                    // Going elsewhere costs a hop for each request, so it must be worth more than this one.
                    let margin = u64::from(need.shape.memory_mib);
                    return roomiest.filter(|node| node.free_mib() > here.free_mib() + margin);
                }
                roomiest.or_else(|| best(&mut self.open.iter(), &fits)).or_else(|| {
                    best(&mut self.open.iter(), &|node| !here.suits(need) && node.suits(need))
                })
            })?;
        chosen.sent.fetch_add(1, Relaxed);
        chosen.sent_mib.fetch_add(need.shape.memory_mib.into(), Relaxed);
        Some(chosen)
    }

    /// Any other node that can keep a paused sandbox, whether or not it could run it now.
    pub fn shelter(&self, here: &str, platform: Option<&Platform>) -> Option<Arc<Node>> {
        let can =
            |node: &&Arc<Node>| node.id != here && platform.is_none_or(|it| node.can_restore(it));
        sample(&self.open).find(can).or_else(|| self.open.iter().find(can)).cloned()
    }

    /// Another node for a run, if one has more than `to_beat` free places.
    pub fn place_run(&self, here: &str, to_beat: i64) -> Option<Arc<Node>> {
        let others = self.open.iter().filter(|node| node.id != here && node.is_open());
        let chosen = others.max_by_key(|node| (node.free_runs(), node.free_mib()));
        let chosen = chosen.filter(|node| node.free_runs() > to_beat)?;
        chosen.sent_runs.fetch_add(1, Relaxed);
        Some(chosen.clone())
    }
}

/// A few neighbours from a random place. Nodes that choose at the same moment then seldom agree.
fn sample(nodes: &[Arc<Node>]) -> impl Iterator<Item = &Arc<Node>> {
    let first = usize::from_ne_bytes(random()) % nodes.len().max(1);
    nodes[first..].iter().chain(&nodes[..first]).take(SAMPLE)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::config::VmmKind;
    use crate::snapshot::VmmBuild;
    use crate::store::Vacancy;

    const SHAPE: Shape = Shape { vcpus: 1, memory_mib: 1024 };
    const BASE: Need = Need { shape: SHAPE, template: Some("base"), platform: None };

    pub fn row(number: usize) -> NodeRow {
        let record = NodeRecord {
            version: 1,
            name: format!("node-{number}"),
            address: String::new(),
            release: String::new(),
            lease_seconds: 60,
            phase: Phase::Ready,
            vmm: VmmKind::Qemu,
            hosts: [("qemu".into(), "cpu".into())].into(),
            builds: vec!["build".into()],
            admin_key: String::new(),
            vacancy: Vacancy {
                free_sandboxes: 100,
                free_memory_mib: 10 * 1024,
                ..Vacancy::default()
            },
        };
        NodeRow { id: format!("{number:03}"), beats: 0, silent_ms: 0, lost: false, record }
    }

    /// The numbers of the nodes that the first one chooses in turn.
    fn choices(rows: &[NodeRow], need: Need, count: usize) -> Vec<usize> {
        let (directory, here) = (Directory::new(rows.into()), Node::from(rows[0].clone()));
        let choose = |_| directory.place(&here, need).map_or(0, |node| node.id.parse().unwrap());
        (0..count).map(choose).collect()
    }

    #[test]
    fn a_warm_machine_comes_before_free_memory_and_this_node_before_an_equal_one() {
        let mut rows = [row(0), row(1), row(2)];
        assert_eq!(choices(&rows, BASE, 2), [0, 0]);
        rows[1].record.vacancy.free_memory_mib = 12 * 1024;
        rows[2].record.vacancy.warm = vec![("base".into(), SHAPE, 2)];
        assert_eq!(choices(&rows, BASE, 4), [2, 2, 1, 0]);
        assert_eq!(choices(&rows, Need { template: None, ..BASE }, 2), [1, 0]);
        rows[0].record.vacancy.warm = vec![("base".into(), SHAPE, 1)];
        assert_eq!(choices(&rows, BASE, 1), [0]);
    }

    #[test]
    fn nothing_goes_to_a_node_that_is_away_or_cannot_restore_it() {
        let mut rows: Vec<_> = (0..7).map(row).collect();
        (rows[0].record.phase, rows[1].record.phase) = (Phase::Draining, Phase::Stopped);
        (rows[2].lost, rows[3].silent_ms) = (true, PRESENT_MS + 1);
        rows[4].record.builds.clear();
        rows[5].record.hosts.clear();
        let vmm = VmmBuild { kind: VmmKind::Qemu, version: [1, 0, 0], digest: "build".into() };
        let platform = Platform { vmm, host: "cpu".into() };
        // Past its room too, since there it can at least queue.
        assert_eq!(choices(&rows, Need { platform: Some(&platform), ..BASE }, 12), [6; 12]);
    }

    #[test]
    fn two_hundred_nodes_are_filled_to_the_last_place_and_none_beyond_its_room() {
        let mut rows: Vec<_> = (0..200).map(row).collect();
        rows[0].record.vacancy.free_sandboxes = 0;
        let mut counts = [0; 200];
        choices(&rows, BASE, 199 * 10 + 1).into_iter().for_each(|node| counts[node] += 1);
        assert_eq!((counts[0], &counts[1..]), (1, &[10; 199][..]));
    }
}
