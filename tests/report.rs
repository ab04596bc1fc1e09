//! The page that the `report` module makes.

mod common;

use common::ms;
use trainyard::report::Report;
use trainyard::{Cluster, Crash, Link, Network, Op, Recovery, Result};

#[test]
fn users_text_stays_text() -> Result<()> {
    let hostile = "</title><script>alert('&')</script>";
    let run = Cluster::simulated(2).keep_timeline(true).run(async |w| {
        w.record(hostile, 0, 1.0);
        w.table::<u8>(hostile, (1, 1)).open().await.map(drop)
    })?;
    let report = Report::new(hostile).verdict(hostile).note(hostile).table([hostile], [[hostile]]);
    let page = report.run(hostile, &run).speed_up(hostile, [(1, 1.0)]).to_html();
    assert!(!page.contains("<script") && !page.contains("http"));
    // The title twice, four texts, and two captions and two keys.
    assert_eq!(page.matches("&lt;script&gt;alert(&#x27;&amp;&#x27;)").count(), 10);
    Ok(())
}

#[test]
fn any_values_can_be_drawn() -> Result<()> {
    let series: [&[f64]; 8] = [
        &[f64::NAN, f64::INFINITY],
        &[f64::MAX, f64::MIN],
        &[0.0, 0.0],
        &[5e-324, 1e-320],
        &[1e9, 1e9 + 1e-6],
        &[1e-140, 1e300],
        &[-3.0],
        &[2.0, f64::NEG_INFINITY, 1.0],
    ];
    for pause in [0, 1] {
        let run = Cluster::simulated(1).keep_timeline(true).run(async |w| {
            for step in 0..3 {
                let values = series
                    .iter()
                    .enumerate()
                    .filter_map(|(name, values)| Some((name, *values.get(step)?)));
                for (name, value) in values {
                    w.record(&name.to_string(), step as u64, value);
                }
                w.spend(ms(pause)).await;
            }
            Ok(())
        })?;
        let page = Report::new("")
            .run("", &run)
            .speed_up("", [(0, f64::NAN), (usize::MAX, -1.0)])
            .to_html();
        assert_eq!(page.matches("<svg").count(), series.len() + 2);
        assert!(!page.contains("NaN"));
    }
    Ok(())
}

#[test]
fn a_million_points_and_ten_thousand_workers_give_a_small_page() -> Result<()> {
    let run = Cluster::simulated(10_000).keep_timeline(true).run(async |w| {
        w.spend(ms(w.rank() as u64)).await;
        for step in 0..100 {
            w.record("loss", step, common::real(w.rank(), step as usize));
        }
        w.barrier().await
    })?;
    let page = Report::new("large").run("run", &run).to_html();
    assert!(page.len() < 60_000, "{} bytes", page.len());
    assert!(page.contains("9375-9999"));
    Ok(())
}

#[test]
fn time_down_is_drawn_only_for_the_worker_that_crashed() -> Result<()> {
    let cluster = Cluster::simulated(3)
        .keep_timeline(true)
        .recovery(Recovery::Replay)
        .crash(Crash::at_call(1, 0));
    let run = cluster.run(async |w| {
        w.spend(ms(500)).await;
        w.barrier().await
    })?;
    let page = Report::new("crash").run("run", &run).to_html();
    let areas = |colour| {
        page.lines().filter(|line| line.starts_with("<polygon") && line.contains(colour)).count()
    };
    assert_eq!([areas("#0072B2"), areas("#F7C873"), areas("#BE1E2D")], [3, 2, 1]);
    Ok(())
}

#[test]
fn a_network_of_sites_gets_a_chart_of_its_links() -> Result<()> {
    let page = |network| {
        let run = Cluster::simulated(2).network(network).keep_timeline(true).run(async |w| {
            w.spend(ms(1)).await;
            w.allreduce_owned(vec![0u8; 3000], Op::Max).await
        });
        run.map(|run| Report::new("").run("<b>", &run).to_html())
    };
    // Every uplink is full, both ways, for 3 of the 4 ms.
    let sites = page(Network::ideal().sites(1, Link::new(ms(0), 1e6)))?;
    assert!(sites.contains("between sites: 75.0% on average") && !sites.contains("<b>"));
    assert!(!page(Network::default())?.contains("How busy"));
    Ok(())
}

#[test]
fn bars_share_one_scale_with_their_limit_and_their_names_stay_text() {
    let bars = [("<b>", vec![1.0, 3.0, f64::NAN]), ("second", vec![2.0, 0.0, -1.0])];
    let page = Report::new("").bars("memory", ["<i>", "two", "unused"], bars, Some(8.0)).to_html();
    let widths = page.split("<rect ").skip(1).map(|rect| {
        let (_, after) = rect.split_once("width=").unwrap();
        after.split(' ').next().unwrap().parse::<f64>().unwrap()
    });
    // The limit is at the full width of 406.
    assert_eq!(
        widths.map(|width| (width * 8.0 / 406.0).round()).collect::<Vec<_>>(),
        [1.0, 3.0, 2.0]
    );
    assert!(
        page.contains("&lt;b&gt;") && page.contains("&lt;i&gt;: 1") && !page.contains("unused")
    );
}
