//! The DNS firewall: one query in, one answer out.
//!
//! Only a query's header and question are read, and none of its bytes are forwarded. An allowed name
//! has one synthetic A record and no other data. Every other name does not exist: musl gives up on
//! its search list after REFUSED, but not after NXDOMAIN.

use blastwall_protocol::rest::{BlockedProtocol, BlockedReason, EventKind, Outcome};
use hickory_proto::op::{Header, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};

use super::name::Name;
use super::policy::Lookup;
use super::policy::Refusal;
use super::report::passed;
use super::session::Session;

const TTL_SECONDS: u32 = 30;
const OWN_REVERSE_ZONES: [&str; 2] = ["18.198.in-addr.arpa", "19.198.in-addr.arpa"];

pub struct Request {
    reply: Message,
    /// The one question, or the code for a query that has no such thing.
    question: Result<Query, ResponseCode>,
}

impl Request {
    /// `None` for bytes that deserve no answer.
    pub fn parse(bytes: &[u8]) -> Option<Request> {
        let mut decoder = BinDecoder::new(bytes);
        let Header { metadata, counts } = Header::read(&mut decoder).ok()?;
        if metadata.message_type != MessageType::Query {
            return None;
        }
        let mut reply = Message::response(metadata.id, metadata.op_code);
        reply.metadata.recursion_desired = metadata.recursion_desired;
        reply.metadata.recursion_available = true;
        let question = match (metadata.op_code, counts.queries) {
            (OpCode::Query, 1) => Query::read(&mut decoder).map_err(|_| ResponseCode::FormErr),
            (OpCode::Query, _) => Err(ResponseCode::FormErr),
            _ => Err(ResponseCode::NotImp),
        };
        reply.add_queries(question.clone());
        Some(Request { reply, question })
    }

    /// With no session the gate is closed, and no name exists.
    pub async fn answer(mut self, session: Option<&Session>) -> Option<Vec<u8>> {
        let outcome = match (&self.question, session) {
            (Ok(question), Some(session)) => look_up(question, session).await,
            (Ok(_), None) => Err(ResponseCode::NXDomain),
            (Err(code), _) => Err(*code),
        };
        match outcome {
            Ok(record) => self.reply.answers.extend(record),
            Err(code) => self.reply.metadata.response_code = code,
        }
        self.reply.to_vec().ok()
    }

    /// The answer for a sandbox that asks too much at once.
    pub fn shed(mut self, session: Option<&Session>) -> Option<Vec<u8>> {
        if let (Ok(question), Some(session)) = (&self.question, session) {
            refuse(question, session, BlockedReason::LimitReached.into());
        }
        self.reply.metadata.response_code = ResponseCode::ServFail;
        self.reply.to_vec().ok()
    }
}

async fn look_up(question: &Query, session: &Session) -> Result<Option<Record>, ResponseCode> {
    // `to_ascii` escapes dots and odd bytes inside a label, and `parse` refuses the escapes.
    let name = Name::parse(&question.name.to_ascii())
        .map_err(|_| refuse(question, session, BlockedReason::Malformed.into()))?;
    // Programs ask for the names of their own and their peers' addresses; nobody tried to get out.
    if name.parents().any(|parent| OWN_REVERSE_ZONES.contains(&parent)) {
        return Err(ResponseCode::NXDomain);
    }
    let lookup = session.judge_lookup(&name).map_err(|why| refuse(question, session, why))?;
    if lookup == Lookup::Observed {
        let verdict = passed(Outcome::Observed, None);
        session.overseer.report(EventKind::Lookup { host: name.to_string(), verdict });
    }
    if lookup != Lookup::Local
        && !session.exists(&name).await.map_err(|_| ResponseCode::ServFail)?
    {
        return Err(ResponseCode::NXDomain);
    }
    if (question.query_type, question.query_class) != (RecordType::A, DNSClass::IN) {
        return Ok(None);
    }
    match session.address_of(&name) {
        Ok(Some(address)) => {
            let data = RData::A(address.into());
            Ok(Some(Record::from_rdata(question.name.clone(), TTL_SECONDS, data)))
        }
        Ok(None) => Err(refuse(question, session, BlockedReason::LimitReached.into())),
        Err(error) => {
            tracing::debug!(%error, "cannot record a name");
            Err(ResponseCode::ServFail)
        }
    }
}

fn refuse(question: &Query, session: &Session, refusal: Refusal) -> ResponseCode {
    let name = question.name.to_lowercase().to_ascii();
    let shown = name.strip_suffix('.').filter(|name| !name.is_empty()).unwrap_or(&name);
    session.refuse(&shown, None, BlockedProtocol::Dns, refusal);
    ResponseCode::NXDomain
}
