//! What a call asks the link for, with its data.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use smallvec::SmallVec;

use super::Receive;
use crate::payload::{Data, Form, Packet};
use crate::protocol::{Delta, Letter, Part, Query, Reply, Site};
use crate::settings::{Nanos, TableSpec};

pub(in crate::worker) enum Request {
    Meet(Attendance, Part),
    /// With data whose form is known only now.
    MeetAs(Attendance, Form, Data),
    Split(Attendance, usize),
    /// With the initial value, on rank 0.
    Open(Attendance, Arc<TableSpec>, Option<Data>),
    Table(usize, TableRequest),
    /// To a rank of the whole run.
    Send(usize, Box<Letter>),
    /// With its deadline.
    Receive(Receive, Option<Nanos>),
    /// It needs nobody.
    Answered(Reply),
}

/// A worker's place in the world that it meets in.
#[derive(Clone, Copy)]
pub(in crate::worker) struct Attendance {
    pub rank: usize,
    pub size: usize,
}

pub(in crate::worker) enum TableRequest {
    Add(Change),
    Read(Parts<Ask>),
    Peek(Parts<Ask>),
    Flush,
    Finish,
}

/// One item for each shard concerned, in rising order of shards.
pub(in crate::worker) type Parts<T> = SmallVec<[(usize, T); 1]>;

/// An add, split over the shards that own its rows.
pub(in crate::worker) struct Change {
    pub parts: Parts<Delta>,
    pub rate: f64,
    pub site: Site,
    pub awaited: bool,
}

/// One shard's part of a read.
pub(in crate::worker) struct Ask {
    pub query: Query,
    pub answer_size: usize,
    pub work: usize,
}

impl Request {
    /// A hash of all that the call's signature does not show.
    pub fn digest(&self) -> u64 {
        let hasher = &mut DefaultHasher::new();
        match self {
            Request::Meet(_, Part::Data(data))
            | Request::MeetAs(_, _, data)
            | Request::Open(_, _, Some(data)) => data.bytes().hash(hasher),
            Request::Meet(_, Part::Packets(packets)) => {
                packets.iter().for_each(|packet| hash_packet(packet, hasher))
            }
            Request::Meet(_, Part::State(state)) => state.each_ref().map(Data::bytes).hash(hasher),
            Request::Split(_, color) => color.hash(hasher),
            Request::Send(_, letter) => hash_packet(&letter.packet, hasher),
            Request::Receive(_, deadline) => deadline.hash(hasher),
            Request::Table(_, TableRequest::Add(Change { parts, rate, .. })) => {
                for (_, delta) in parts {
                    (rate.to_bits(), delta.rows(), delta.data().map(Data::bytes)).hash(hasher);
                }
            }
            Request::Table(_, TableRequest::Read(asks)) => {
                asks.iter().for_each(|(_, ask)| match &ask.query {
                    Query::Rows(rows) => rows.hash(hasher),
                    Query::Select(columns) => columns.hash(hasher),
                    Query::Nothing | Query::Whole | Query::Aggregate(_) => {}
                })
            }
            Request::Meet(..) | Request::Open(..) | Request::Table(..) | Request::Answered(_) => {}
        }
        hasher.finish()
    }
}

fn hash_packet(packet: &Packet, hasher: &mut DefaultHasher) {
    match packet {
        Packet::One(form, data) => (form.to_string(), data.bytes()).hash(hasher),
        Packet::Pair(pair) => pair.iter().for_each(|half| hash_packet(half, hasher)),
    }
}
