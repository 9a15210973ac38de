//! What JWT, scraping and one event sink cost together.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::{Result, ensure};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    harness::{
        participant::Participant,
        server::{Server, wait_until},
        statistics::median,
        store::Store,
        usage::read_process_cpu,
        workload::{EVENTS_PER_SAGA, SAGA, Workload},
    },
    options::Options,
};

const CLIENT_COUNT: usize = 256;
const OUTBOX_SERIES: &str = r#"assent_outbox_events{sink="sink"}"#;

/// Prints the rate and CPU time on each `--store`, with and without those features.
pub async fn run(options: &Options) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256)?;
    std::fs::write(directory.path().join("key"), pair.public_key_pem())?;
    let claims = json!({ "iss": "i", "aud": "a", "sub": "shop", "exp": u32::MAX });
    let key = EncodingKey::from_rsa_pem(pair.serialize_pem().as_bytes())?;
    let token = jsonwebtoken::encode(&Header::new(Algorithm::RS256), &claims, &key)?;
    let signed = Workload { bearer: format!("Bearer {token}").leak(), ..SAGA };

    for server in &options.store {
        let participant = Participant::start().await?;
        let sink = match &options.kafka {
            Some(broker) => {
                format!("kafka = {{ brokers = ['{broker}'], topic = 'assent-benchmark' }}")
            }
            None => participant.format_webhook_config(),
        };
        let extra_config = format!(
            "[jwt]\nissuer = 'i'\naudience = 'a'\nkeys = {:?}\n\
             [callers.shop]\nsubject = 'shop'\nparticipants = ['bank']\n[sinks.sink]\n{sink}",
            directory.path().join("key")
        );
        let stores = [Store::create(server).await?, Store::create(server).await?];
        let config = participant.format_config("bank");
        println!(
            "\nRS256, a scrape each second and a {} sink, on {}",
            &sink[..sink.find(' ').unwrap_or(0)],
            stores[0].kind
        );
        let plain = Server::start_with_store(&stores[0], &config).await?;
        let configured = Server::start_with_store(&stores[1], &(config + &extra_config)).await?;

        // Returns the rate, and the CPU µs per transaction of the node and the load together.
        let round = async |server: &Server, workload: Workload| {
            let read_cpu_seconds = || {
                anyhow::Ok(read_process_cpu(server.id())? + read_process_cpu(std::process::id())?)
            };
            let before = read_cpu_seconds()?;
            let committed_before = server.count_committed().await?;
            let rate = workload
                .run(&[server.address], &participant, CLIENT_COUNT, options.timing)
                .await?
                .rate;
            anyhow::Ok([
                rate,
                1e6 * (read_cpu_seconds()? - before)
                    / (server.count_committed().await? - committed_before) as f64,
            ])
        };
        let mut without = Vec::new();
        let mut with = Vec::new();
        for _ in 0..options.rounds {
            without.push(round(&plain, SAGA).await?);
            let scrape = async {
                loop {
                    sleep(Duration::from_secs(1)).await;
                    configured.get_metric(OUTBOX_SERIES).await?;
                }
            };
            let sample = tokio::select! { sample = round(&configured, signed) => sample, failed = scrape => failed }?;
            let lag_seconds = configured.get_metric(OUTBOX_SERIES).await? as f64
                / EVENTS_PER_SAGA as f64
                / sample[0];
            ensure!(
                lag_seconds < 0.5,
                "the sink fell {lag_seconds:.1} s behind, which hides its cost"
            );
            with.push(sample);
            configured.wait_until_all_finished().await?;
            wait_until("all events to be sent", async || {
                Ok(configured.get_metric(OUTBOX_SERIES).await? == 0)
            })
            .await?;
        }
        let arrived = participant.events.load(Relaxed);
        let expected_count = EVENTS_PER_SAGA * configured.count_committed().await?;
        ensure!(
            options.kafka.is_some() || arrived == expected_count,
            "{arrived} of {expected_count} events arrived"
        );
        let [without, with] = [without, with]
            .map(|rounds| [0, 1].map(|index| median(rounds.iter().map(|sample| sample[index]))));
        for (title, [rate, micros]) in [("without", without), ("with", with)] {
            println!("{title:<8} {rate:>7.0} tx/s  {micros:.0} µs in the node and the load");
        }
        println!(
            "{:.0}% kept, and {:.0}% by that time alone",
            100.0 * with[0] / without[0],
            100.0 * without[1] / with[1]
        );
    }
    Ok(())
}
