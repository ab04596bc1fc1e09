//! Every format stays readable, and the newest is what is written.

use std::fs;

use tempfile::tempdir;
use trainyard::Consistency::{Bsp, Ssp};
use trainyard::half::f16;
use trainyard::ndarray::{Array2, Axis, array};
use trainyard::{Result, Run, Tensors, Updater, Value, Worker};

use crate::{name, sim};

pub const FIXTURE: &[u8] =
    include_bytes!("../fixtures/checkpoint-v1/checkpoint-00000001.safetensors");
const FORMAT_2: &[u8] = include_bytes!("../fixtures/checkpoint-v2/checkpoint-00000001.safetensors");

/// In an empty directory this writes the fixture. From there it returns what shows the stored
/// state.
async fn sample(w: Worker) -> Result<Vec<String>> {
    let alone = w.split(w.rank()).await?;
    let counts = alone.table::<i64>("counts", (1, 1)).open().await?;
    let rounds = w.table::<f32>("rounds", (2, 2)).consistency(Bsp).updater(Updater::sgd(1.0));
    let rounds = rounds.shards(2).open().await?;
    let momentum = w.table::<f64>("momentum", (1, 1)).updater(Updater::momentum(1.0, 0.5));
    let momentum = momentum.consistency(Ssp(1)).open().await?;
    let adagrad = w.table::<f32>("adagrad", (1, 1)).updater(Updater::adagrad(5.0)).open().await?;
    let adam = w.table::<f16>("adam", (1, 2)).updater(Updater::adam(0.25)).open().await?;

    let Some(state) = w.load_checkpoint::<String, usize>().await? else {
        counts.add(array![[7 + w.rank() as i64]]).await?;
        if w.rank() == 0 {
            drop(rounds.with_learning_rate(0.5).add(array![[1.0, 2.0], [3.0, 4.0]]));
            drop(rounds.add_rows(&[1], array![[10.0, 20.0]]));
            drop(rounds.add_replicated(array![100.0, 200.0], Axis(0)));
            drop(rounds.add_replicated(array![1000.0, 2000.0], Axis(1)));
            drop(rounds.add_rows(&[], Array2::zeros((0, 2))));
            momentum.add(array![[4.0]]).await?;
            adagrad.add(array![[3.0]]).await?;
            adam.add(array![[f16::ONE, f16::NEG_ONE]]).await?;
            alone.send(0, 3, 9u8).await?;
            w.send(1, 1, array![[1i16, -2]]).await?;
            w.send(1, 2, (vec![0.5f32], Value("text".to_owned()))).await?;
        } else {
            momentum.finish().await?;
        }
        w.checkpoint(&"global", &(40 + w.rank())).await?;
        return Ok(Vec::new());
    };
    let mut seen = vec![format!("{} {state:?}", w.version()), counts.get().await?.to_string()];
    if w.rank() == 0 {
        momentum.add(array![[0.0]]).await?;
        adagrad.add(array![[4.0]]).await?;
        adam.add(array![[f16::ZERO, f16::ZERO]]).await?;
        seen.push(format!("{} {}", momentum.get().await?, adagrad.get().await?));
        seen.push(format!("{:.4}", adam.get().await?.mapv(f32::from)));
        seen.push(alone.recv::<u8>(0, 3).await?.to_string());
    } else {
        rounds.with_learning_rate(0.5).add_rows_async(&[0], array![[1.0, 1.0]]).await?;
        seen.push(format!("{:?}", w.recv::<(Vec<f32>, Value<String>)>(0, 2).await?));
        seen.push(w.recv::<Array2<i16>>(0, 1).await?.to_string());
    }
    w.checkpoint(&"global", &0).await?;
    rounds.finish().await?;
    seen.push(rounds.get().await?.to_string());
    Ok(seen)
}

pub fn resume_sample(file: &[u8]) -> Result<Run<Vec<String>>> {
    let dir = tempdir()?;
    fs::write(dir.path().join(name(1)), file)?;
    sim(2, &dir).run(sample)
}

#[test]
fn a_checkpoint_of_each_format_resumes() -> Result<()> {
    let rounds = "[[-1101, -1201.5],\n [-2111.5, -2222]]";
    // Adam's second step is 0.25 · (0.09 / 0.19) / √(0.000999 / 0.001999) = 0.1675.
    let first =
        [r#"1 ("global", 40)"#, "[[7]]", "[[-6]] [[-9]]", "[[-0.4175, 0.4175]]", "9", rounds];
    let second = [r#"1 ("global", 41)"#, "[[8]]", r#"([0.5], Value("text"))"#, "[[1, -2]]", rounds];
    for file in [FIXTURE, FORMAT_2] {
        assert_eq!(resume_sample(file)?.outputs(), [&first[..], &second[..]]);
    }
    Ok(())
}

#[test]
fn what_is_written_is_still_format_2() -> Result<()> {
    let dir = tempdir()?;
    sim(2, &dir).run(sample)?;
    let written = fs::read(dir.path().join(name(1)))?;
    assert!(
        written == FORMAT_2,
        "the bytes have changed; if the format has, it needs a new number"
    );
    Ok(())
}

pub const WITH_TENSORS: &[u8] =
    include_bytes!("../fixtures/checkpoint-v2/tensors/checkpoint-00000001.safetensors");

/// Like `sample`, for what format 2 has added.
pub async fn sample_of_tensors(w: Worker) -> Result<String> {
    type Message = (u8, Option<Vec<f32>>, Option<u8>);
    let Some(((), (), tensors)) = w.load_checkpoint_tensors().await? else {
        let mut tensors = Tensors::new();
        tensors.insert("weights", array![[1.0f32, 2.0], [3.0, 4.0]]);
        tensors.insert_share("moments", vec![w.rank() as u16; 1 + 2 * w.rank()]);
        w.send(1 - w.rank(), 0, (7u8, Some(vec![0.5f32]), None::<u8>)).await?;
        return w.checkpoint_tensors(&(), &(), tensors).await.map(|()| String::new());
    };
    let (weights, moments) = (tensors.get::<f32>("weights")?, tensors.get::<u16>("moments")?);
    Ok(format!("{weights} {moments} {:?}", w.recv::<Message>(1 - w.rank(), 0).await?))
}

#[test]
fn tensors_triples_and_options_are_written_and_read_as_in_format_2() -> Result<()> {
    let dir = tempdir()?;
    sim(2, &dir).run(sample_of_tensors)?;
    assert!(fs::read(dir.path().join(name(1)))? == WITH_TENSORS, "the bytes have changed");
    let seen = |share| format!("[[1, 2],\n [3, 4]] {share} (7, Some([0.5]), None)");
    assert_eq!(sim(2, &dir).run(sample_of_tensors)?.outputs(), ["[0, 1]", "[1, 1]"].map(seen));
    Ok(())
}

#[test]
fn other_readers_find_a_table_of_usize_in_the_unsigned_type_of_its_width() -> Result<()> {
    let dir = tempdir()?;
    sim(1, &dir).run(async |w| {
        w.table::<usize>("t", (1, 1)).init(array![[usize::MAX - 1]]).open().await?;
        w.load_checkpoint::<(), ()>().await?;
        w.checkpoint(&(), &()).await
    })?;
    let bytes = fs::read(dir.path().join(name(1)))?;
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let values = file.tensor("tables/0/t/values").unwrap();
    assert_eq!(format!("{:?}", values.dtype()), format!("U{}", usize::BITS));
    assert_eq!(values.data(), (usize::MAX - 1).to_le_bytes());
    Ok(())
}
