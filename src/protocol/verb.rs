//! The kinds of call, and the one definition of each collective, which every engine reads.

use crate::network::Pattern;

macro_rules! verbs {
    ($($verb:ident $name:literal)*) => {
        /// The kind of a call or a delay.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
        pub(crate) enum Verb { $($verb),* }

        impl Verb {
            /// The name of the method that the trainer called.
            pub fn name(self) -> &'static str {
                match self { $(Verb::$verb => $name),* }
            }
        }
    };
}

verbs! {
    Spend "spend" Compute "compute" Sleep "sleep"
    Barrier "barrier" Allreduce "allreduce" AllreduceEach "allreduce_each"
    AllreduceBy "allreduce_by" Reduce "reduce" ReduceScatter "reduce_scatter"
    Broadcast "broadcast" BroadcastValue "broadcast_value" EnsureSame "ensure_same"
    Allgather "allgather" Gather "gather" Alltoall "alltoall" Scatter "scatter"
    Split "split" Group "group" Regroup "regroup" Open "open"
    Checkpoint "checkpoint" CheckpointTensors "checkpoint_tensors" LoadCheckpoint "load_checkpoint"
    LoadCheckpointAll "load_checkpoint_all" LoadCheckpointTensors "load_checkpoint_tensors"
    Send "send" Recv "recv" RecvAny "recv_any" RecvAnyUntil "recv_any_until"
    Get "get" GetInto "get_into" GetRows "get_rows" Peek "peek" Refresh "refresh" Entries "entries"
    Add "add" AddRows "add_rows" AddAsync "add_async" AddRowsAsync "add_rows_async"
    AddReplicated "add_replicated" Flush "flush" Finish "finish"
    Aggregate "aggregate" AggregateAxis "aggregate_axis" SelectPerRow "select_per_row"
}

/// What a collective does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spec {
    pub senders: Senders,
    pub combine: Combine,
    pub receivers: Receivers,
    /// The formula by which the simulator times it.
    pub pattern: Pattern,
    pub lines: Lines,
}

/// Whose data counts. The root is the one in the call's `Detail`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Senders {
    All,
    Root,
}

/// What is made of the senders' contributions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Combine {
    /// They bring `Nothing`, and the reply is `Done`.
    Nothing,
    /// Each brings a `Buffer`. These are folded in rank order by the op in the call's `Detail`, and the
    /// reply is `Data`.
    Fold,
    /// The root's `Buffer` is the reply, as `Data`. Another member may bring one to be filled.
    Copy,
    /// Each brings a `Buffer`, and the run ends unless all have the same bits.
    Compare,
    /// Each brings a `Part`, and the reply is all of them in rank order, as `Gathered`.
    Collect,
    /// Each brings `Parts`, one for each member. The reply is a `Bundle` of the member's own.
    Deal,
    /// Each brings a `Choice`, and the reply is the `World` of those who chose its colour.
    Split,
    /// It needs what only the coordinator knows, so under MPI it goes through rank 0.
    Coordinator(Duty),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Duty {
    Group,
    Regroup,
    Open,
    Save,
    Load,
}

/// Who gets the result. The others get `Done` in place of `Data`, and an empty list in place of parts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Receivers {
    All,
    Root,
    /// Each gets its `share` of a fold.
    EachItsShare,
}

/// What is asked of the lines from which members make an unnamed call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Lines {
    /// Nothing, since no harm comes of taking one such call for another.
    Any,
    /// No two ranks may reach lines in different orders.
    InOrder,
    /// The same, and under `check_call_lines` all must be at one line.
    Checked,
}

impl Verb {
    /// The definition of a collective, or `None` for any other call.
    #[inline]
    #[rustfmt::skip]
    pub const fn spec(self) -> Option<Spec> {
        use {Combine as C, Lines as L, Pattern as P, Receivers as R, Senders as S, Verb::*};

        const fn duty(duty: Duty) -> (S, C, R, P, L) {
            (S::All, C::Coordinator(duty), R::All, P::Meeting, L::Any)
        }
        // Traffic that runs backwards takes the same time, so a reduce is timed as a broadcast.
        let (senders, combine, receivers, pattern, lines) = match self {
            Barrier                    => (S::All,  C::Nothing, R::All,          P::Meeting,       L::Any),
            Allreduce | AllreduceEach  => (S::All,  C::Fold,    R::All,          P::Allreduce,     L::Checked),
            AllreduceBy                => (S::All,  C::Collect, R::All,          P::Allgather,     L::Checked),
            Reduce                     => (S::All,  C::Fold,    R::Root,         P::Broadcast,     L::Checked),
            ReduceScatter              => (S::All,  C::Fold,    R::EachItsShare, P::ReduceScatter, L::Checked),
            Broadcast | BroadcastValue => (S::Root, C::Copy,    R::All,          P::Broadcast,     L::InOrder),
            EnsureSame                 => (S::All,  C::Compare, R::All,          P::Meeting,       L::Any),
            Allgather                  => (S::All,  C::Collect, R::All,          P::Allgather,     L::InOrder),
            Gather                     => (S::All,  C::Collect, R::Root,         P::Allgather,     L::InOrder),
            Alltoall                   => (S::All,  C::Deal,    R::All,          P::Alltoall,      L::InOrder),
            Scatter                    => (S::Root, C::Deal,    R::All,          P::ReduceScatter, L::InOrder),
            Split                      => (S::All,  C::Split,   R::All,          P::Meeting,       L::Checked),
            Group => duty(Duty::Group),
            Regroup => duty(Duty::Regroup),
            Open => duty(Duty::Open),
            Checkpoint | CheckpointTensors => duty(Duty::Save),
            LoadCheckpoint | LoadCheckpointAll | LoadCheckpointTensors => duty(Duty::Load),

            Spend | Compute | Sleep | Send | Recv | RecvAny | RecvAnyUntil
            | Get | GetInto | GetRows | Peek | Refresh | Entries
            | Add | AddRows | AddAsync | AddRowsAsync | AddReplicated | Flush | Finish
            | Aggregate | AggregateAxis | SelectPerRow => return None,
        };
        // The engines would not agree on any other combination.
        debug_assert!(matches!(
            (senders, combine, receivers),
            (S::All, C::Fold, _)
                | (S::Root, C::Copy | C::Deal, R::All)
                | (S::All, C::Collect, R::Root)
                | (S::All, C::Nothing | C::Compare | C::Collect | C::Deal | C::Split | C::Coordinator(_), R::All)
        ));
        Some(Spec { senders, combine, receivers, pattern, lines })
    }

    #[inline]
    pub fn combine(self) -> Option<Combine> {
        Some(self.spec()?.combine)
    }

    #[inline]
    pub fn duty(self) -> Option<Duty> {
        if let Combine::Coordinator(duty) = self.combine()? { Some(duty) } else { None }
    }

    /// Whether it talks to others, as `spend`, `compute` and `sleep` do not.
    #[inline]
    pub fn is_call(self) -> bool {
        !matches!(self, Verb::Spend | Verb::Compute | Verb::Sleep)
    }

    #[inline]
    pub fn loads(self) -> bool {
        self.duty() == Some(Duty::Load)
    }

    #[inline]
    pub fn saves(self) -> bool {
        self.duty() == Some(Duty::Save)
    }

    /// Whether the worker's earlier adds and messages must have arrived before it joins.
    #[inline]
    pub fn is_fence(self) -> bool {
        self == Verb::Barrier || self.saves() || self.loads()
    }

    /// Whether it is a send or an add.
    #[inline]
    pub fn writes(self) -> bool {
        use Verb::*;
        matches!(self, Send | Add | AddRows | AddAsync | AddRowsAsync | AddReplicated)
    }

    pub fn receives(self) -> bool {
        matches!(self, Verb::Recv | Verb::RecvAny | Verb::RecvAnyUntil)
    }
}
