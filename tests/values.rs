//! A serde value that a call accepts comes back whole. Any other is refused when it is given.

mod common;

use common::{assert_refused, passes};
use serde::ser::SerializeSeq;
use serde::{Deserialize, Serialize, Serializer, de::DeserializeOwned};
use trainyard::{Cluster, Result, Value, Worker};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Link {
    next: Option<Box<Link>>,
}

fn chain(levels: usize) -> Link {
    (1..levels).fold(Link { next: None }, |link, _| Link { next: Some(Box::new(link)) })
}

async fn assert_refused_everywhere<V>(w: &Worker, mut value: V, why: &str)
where
    V: Clone + Serialize + DeserializeOwned + Send + Sync + 'static,
{
    assert_refused(w.checkpoint(&value, &()).await, &["checkpoint", why]);
    assert_refused(w.checkpoint(&(), &value).await, &["checkpoint", why]);
    assert_refused(w.broadcast_value(&mut value, w.rank()).await, &["broadcast_value", why]);
    assert_refused(w.allgather(Value(value.clone())).await.map(drop), &["allgather", why]);
    assert_refused(w.send(0, 0, Value(value)).await, &["send", why]);
}

#[test]
fn what_would_not_come_back_is_refused() -> Result<()> {
    #[derive(Clone, Deserialize)]
    struct Miscounted;
    impl Serialize for Miscounted {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            let mut items = serializer.serialize_seq(Some(1))?;
            [1, 2].iter().try_for_each(|item| items.serialize_element(item))?;
            items.end()
        }
    }
    #[derive(Clone, Deserialize)]
    struct Endless;
    impl Serialize for Endless {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            [self].serialize(serializer)
        }
    }
    passes(&[2], async |w| {
        assert_refused_everywhere(&w, chain(1025), "nested over 1024 levels").await;
        assert_refused_everywhere(&w, Endless, "nested over 1024 levels").await;
        assert_refused_everywhere(&w, vec![Some(None::<u8>)], "come back as None").await;
        assert_refused_everywhere(&w, Some(()), "come back as None").await;
        assert_refused_everywhere(&w, Miscounted, "declares 1 items and gives 2").await;
        Ok(())
    })
}

#[test]
fn the_deepest_state_that_is_accepted_is_resumed() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let state = (chain(1024), [Some(Some(1u8)), None]);
    let trainer = async |w: Worker| {
        let loaded = w.load_checkpoint().await?;
        w.checkpoint(&state.0, &state.1).await?;
        Ok(loaded.map(|loaded: (Link, _)| loaded == state))
    };
    let cluster = Cluster::threads(1).checkpoint_dir(dir.path());
    assert_eq!(cluster.run(trainer)?.outputs(), [None]);
    assert_eq!(cluster.run(trainer)?.outputs(), [Some(true)]);
    Ok(())
}

#[test]
#[ignore = "it needs 9 GB of memory"]
fn a_string_of_4_gib_is_refused_and_two_halves_come_back() -> Result<()> {
    const LEN: usize = 4_294_967_301;
    let run = Cluster::threads(1).run(async |w| {
        assert_refused(w.checkpoint(&"x".repeat(LEN), &()).await, &["4294967301 bytes"]);
        w.load_checkpoint::<(), ()>().await?;
        let saved = w.checkpoint(&["x".repeat(LEN / 2), "y".repeat(LEN / 2 + 1)], &());
        saved.await?;
        let (halves, ()): ([String; 2], ()) = w.load_checkpoint().await?.expect("it was saved");
        Ok(halves[0].len() + halves[1].len())
    })?;
    assert_eq!(run.outputs(), [LEN]);
    Ok(())
}
