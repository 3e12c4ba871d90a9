//! Who has room on the host, and who gets it next. It reads no clock and never waits.
//!
//! Tenants take turns, and each one's requests keep their order. While the request whose turn it
//! is does not fit, other tenants' may pass it, but together they take only what it will not need.
//! So it waits for nobody who came after its turn began, and holds up no more than it must.

use std::collections::{HashMap, VecDeque};

pub type Ticket = u64;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Amount {
    pub sandboxes: u64,
    pub memory_mib: u64,
    pub disk_mib: u64,
}

/// What keeps a request waiting.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Lack {
    #[error("it runs as many sandboxes as `capacity.sandboxes` allows")]
    Sandboxes,
    #[error("its memory is taken, up to `capacity.memory_mib` times `capacity.memory_overcommit`")]
    Memory,
    #[error("its disk is taken, up to its size times `capacity.disk_overcommit`")]
    Disk,
    #[error("its available memory is down to `capacity.memory_reserve_mib`")]
    Reserve,
    #[error("the room that it has is kept for earlier requests")]
    Turn,
}

pub struct Line {
    total: Amount,
    held: Amount,
    holders: HashMap<Ticket, Amount>,
    /// The first has the turn. None is empty.
    lanes: VecDeque<Lane>,
    /// The holders that have passed the request whose turn it is.
    passers: Vec<Ticket>,
}

struct Lane {
    tenant: String,
    waiting: VecDeque<(Ticket, Amount)>,
}

impl Amount {
    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            sandboxes: with(self.sandboxes, other.sandboxes),
            memory_mib: with(self.memory_mib, other.memory_mib),
            disk_mib: with(self.disk_mib, other.disk_mib),
        }
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    pub fn exceeds(self, total: Self) -> Option<Lack> {
        [
            (self.sandboxes > total.sandboxes, Lack::Sandboxes),
            (self.memory_mib > total.memory_mib, Lack::Memory),
            (self.disk_mib > total.disk_mib, Lack::Disk),
        ]
        .into_iter()
        .find_map(|(exceeds, lack)| exceeds.then_some(lack))
    }
}

impl Line {
    pub fn new(total: Amount) -> Self {
        let (holders, lanes, passers) = Default::default();
        Self { total, held: Amount::default(), holders, lanes, passers }
    }

    pub fn held(&self) -> Amount {
        self.held
    }

    pub fn lack(&self, amount: Amount) -> Option<Lack> {
        self.held.plus(amount).exceeds(self.total)
    }

    /// Gives room whether or not there is any.
    pub fn hold(&mut self, ticket: Ticket, amount: Amount) {
        self.held = self.held.plus(amount);
        self.holders.insert(ticket, amount);
    }

    pub fn join(&mut self, ticket: Ticket, tenant: &str, amount: Amount) {
        match self.lanes.iter_mut().find(|lane| lane.tenant == tenant) {
            Some(lane) => lane.waiting.push_back((ticket, amount)),
            None => {
                let waiting = [(ticket, amount)].into();
                self.lanes.push_back(Lane { tenant: tenant.into(), waiting });
            }
        }
    }

    /// Gives up a place or room, whichever the ticket has.
    pub fn leave(&mut self, ticket: Ticket) {
        if let Some(amount) = self.holders.remove(&ticket) {
            self.held = self.held.combine(amount, u64::saturating_sub);
            return self.passers.retain(|passer| *passer != ticket);
        }
        match self.lanes.iter().position(|lane| lane.waiting[0].0 == ticket) {
            Some(at) => drop(self.take_first_of(at)),
            None => self.lanes.iter_mut().for_each(|lane| lane.waiting.retain(|it| it.0 != ticket)),
        }
    }

    /// Gives room to the next request that may have it.
    pub fn serve(&mut self) -> Option<Ticket> {
        let first = self.lanes.front()?.waiting[0].1;
        let passers = self.passers.iter().filter_map(|ticket| self.holders.get(ticket));
        let kept = passers.copied().fold(first, Amount::plus);
        let at = self.lanes.iter().enumerate().position(|(at, lane)| {
            let amount = lane.waiting[0].1;
            let is_fair = at == 0 || kept.plus(amount).exceeds(self.total).is_none();
            is_fair && self.lack(amount).is_none()
        })?;
        let (ticket, amount) = self.take_first_of(at)?;
        self.hold(ticket, amount);
        self.passers.extend((at > 0).then_some(ticket));
        Some(ticket)
    }

    /// Who must go when one too many wait: the newest request of the tenant with the most.
    pub fn last_of_the_longest(&self) -> Option<Ticket> {
        let last = |lane: &Lane| Some((lane.waiting.len(), lane.waiting.back()?.0));
        self.lanes.iter().filter_map(last).max().map(|(_, ticket)| ticket)
    }

    /// Spends the lane's turn, also on a request that gave up.
    fn take_first_of(&mut self, at: usize) -> Option<(Ticket, Amount)> {
        let mut lane = self.lanes.remove(at)?;
        let first = lane.waiting.pop_front();
        if !lane.waiting.is_empty() {
            self.lanes.push_back(lane);
        }
        if at == 0 {
            self.passers.clear();
        }
        first
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TOTAL: Amount = Amount { sandboxes: 6, memory_mib: 16, disk_mib: 20 };

    proptest! {
        /// Requests of four tenants come and go, waiting or not, in any order.
        #[test]
        fn nothing_is_given_twice_lost_or_kept_from_the_request_whose_turn_it_is(
            steps in prop::collection::vec(
                (0..4u8, 1..=16u64, 1..=10u64, prop::option::of(any::<prop::sample::Index>())),
                1..120,
            ),
        ) {
            let mut line = Line::new(TOTAL);
            let (mut asked, mut present) = (Vec::new(), Vec::new());
            let (mut last_served, mut turn, mut since_turn) = (HashMap::new(), None, Vec::new());
            for (tenant, memory_mib, disk_mib, leaver) in steps {
                match leaver.filter(|_| !present.is_empty()) {
                    Some(leaver) => line.leave(present.remove(leaver.index(present.len()))),
                    None => {
                        let amount = Amount { sandboxes: 1, memory_mib, disk_mib };
                        present.push(asked.len() as Ticket);
                        line.join(asked.len() as Ticket, &tenant.to_string(), amount);
                        asked.push((tenant, amount));
                    }
                }
                loop {
                    let first = line.lanes.front().map(|lane| lane.waiting[0]);
                    if std::mem::replace(&mut turn, first) != first {
                        since_turn.clear();
                    }
                    let Some(ticket) = line.serve() else { break };
                    since_turn.push(ticket);
                    let earlier = last_served.insert(asked[ticket as usize].0, ticket);
                    prop_assert!(earlier < Some(ticket), "a tenant's order was changed");
                }
                let held_by = |tickets: &[Ticket]| {
                    let holders = tickets.iter().filter(|it| line.holders.contains_key(*it));
                    holders.map(|it| asked[*it as usize].1).fold(Amount::default(), Amount::plus)
                };
                prop_assert_eq!(line.held, held_by(&present));
                prop_assert_eq!(line.held.exceeds(TOTAL), None);
                if let Some((_, first)) = turn {
                    prop_assert!(line.lack(first).is_some(), "it waits, and there is room");
                    prop_assert_eq!(held_by(&since_turn).plus(first).exceeds(TOTAL), None);
                }
            }
            present.into_iter().for_each(|ticket| line.leave(ticket));
            prop_assert!(line.lanes.is_empty() && line.holders.is_empty() && line.passers.is_empty());
        }
    }
}
