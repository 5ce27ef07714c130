//! The demo's traffic: real requests through its balancers, at a rate that rises and falls.

use std::{io, time::Duration};

use reqwest::Url;
use tokio::time::{Instant, sleep};

use crate::os::http_client;

const PAGES: [&str; 4] = ["/", "/basket", "/search?q=widget", "/checkout"];
/// The mean number of requests a second, and how far it swings to either side.
const RATE: (f64, f64) = (40.0, 5.0);
const TIMEOUT: Duration = Duration::from_secs(10);

pub async fn visit(urls: Vec<Url>) -> io::Result<()> {
    let began = Instant::now();
    for url in urls.iter().cycle() {
        let page = url.join(PAGES[fastrand::usize(..PAGES.len())]).map_err(io::Error::other)?;
        let request =
            http_client::for_url(url, true).map_err(io::Error::other)?.get(page).timeout(TIMEOUT);
        tokio::spawn(async move { request.send().await?.bytes().await });
        let rate = RATE.0 + RATE.1 * (began.elapsed().as_secs_f64() / 12.0).sin();
        sleep(Duration::from_secs_f64(1.0 / rate)).await;
    }
    Ok(())
}
