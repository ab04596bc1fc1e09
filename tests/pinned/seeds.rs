//! The seed that `explore` reports for a bug, which users keep as `TRAINYARD_SEED`.

use crate::assert_released;
use crate::common::ms;
use trainyard::{Cluster, Error, Result, Worker, ndarray::array};

/// The trainer returns whether all went well. The search starts from five seeds in turn.
fn pin(case: &str, trainer: impl AsyncFn(Worker) -> Result<bool> + Sync) {
    let reported = [0, 1000, 2000, 3000, 4000].map(|first| {
        let found = Cluster::simulated(3).seed(first).explore(1000, &trainer, |run| {
            if run.outputs() == [true; 3] { Ok(()) } else { Err(Error::other("the race is lost")) }
        });
        let message = found.expect_err("the bug is found").to_string();
        assert!(message.contains("the race is lost"), "{message}");
        message.rsplit_once("TRAINYARD_SEED=").expect("it names the seed").1.to_owned()
    });
    assert_released(case, &reported.join(", "));
}

#[test]
fn a_missing_barrier() {
    pin("seeds of a missing barrier", async |w| {
        let count = w.table::<u32>("count", (1, 1)).open().await?;
        count.add(array![[1]]).await?;
        w.sleep(ms(5000)).await;
        Ok(count.get().await?[[0, 0]] == 3)
    });
}

#[test]
fn messages_taken_to_come_in_rank_order() {
    pin("seeds of a wrong order", async |w| {
        if w.rank() > 0 {
            w.spend(ms(1) * 2000u32.pow(w.rank() as u32 - 1)).await;
            return w.send(0, 0, 1u8).await.map(|()| true);
        }
        Ok([w.recv_any::<u8>(0).await?.0, w.recv_any::<u8>(0).await?.0] == [1, 2])
    });
}

#[test]
fn a_message_that_overtakes_the_add_it_announces() {
    pin("seeds of an overtaken add", async |w| {
        let table = w.table::<u32>("data", (2, 1)).shards(2).open().await?;
        match w.rank() {
            0 => table.add_async(array![[1], [1]]).await.and(w.send(1, 0, 0u8).await)?,
            1 => w.send(2, 0, w.recv::<u8>(0, 0).await?).await?,
            _ => return w.recv::<u8>(1, 0).await.and(table.get().await).map(|t| t.sum() == 2),
        }
        Ok(true)
    });
}
