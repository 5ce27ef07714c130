//! A TLS client, and an authority that makes certificates for a test.

use std::{
    io::{self, BufReader},
    net::TcpStream,
    sync::Arc,
    time::{Duration, SystemTime},
};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, pem::PemObject},
};

use super::{
    Project,
    http::{Connection, Message},
    http2::{self, Http2},
};

pub type Stream = StreamOwned<ClientConnection, TcpStream>;

pub const LOCAL_AUTHORITY: &str = ".trueup/tls/ca.pem";

/// Connects to one port, and trusts one authority.
#[derive(Clone)]
pub struct Client {
    pub port: u16,
    config: ClientConfig,
}

/// Returns the HTTPS port of the project's first balancer.
pub fn port(project: &Project) -> u16 {
    let url = project.status()["balancers"][0]["tls_url"].clone();
    url.as_str().unwrap().rsplit(':').next().unwrap().parse().unwrap()
}

impl Client {
    pub fn new(port: u16, authority: &str) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(authority.as_bytes()).unwrap()).unwrap();
        let mut config = ClientConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        )
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
        config.resumption = rustls::client::Resumption::disabled();
        Self { port, config }
    }

    /// Returns a client for the first balancer of a project with `tls = "local"`.
    pub fn of(project: &Project) -> Self {
        Self::new(port(project), &project.read(LOCAL_AUTHORITY).unwrap())
    }

    pub fn connect(&self, name: &str) -> io::Result<Connection<Stream>> {
        self.connect_at("127.0.0.1", name)
    }

    pub fn connect_at(&self, ip: &str, name: &str) -> io::Result<Connection<Stream>> {
        let mut socket = Connection::over(TcpStream::connect((ip, self.port))?)?.0.into_inner();
        let mut tls =
            ClientConnection::new(self.config.clone().into(), name.to_owned().try_into().unwrap())
                .unwrap();
        while tls.is_handshaking() {
            tls.complete_io(&mut socket)?;
        }
        Ok(Connection(BufReader::new(StreamOwned::new(tls, socket))))
    }

    pub fn get(&self, name: &str, path: &str) -> Message {
        self.connect(name).unwrap().request(&format!("GET {path}"), name, "").unwrap()
    }

    /// Returns the certificate that is served for the name, if it is trusted.
    pub fn certificate(&self, name: &str) -> Option<Vec<u8>> {
        self.connect(name).ok().map(|it| certificate_of(&it))
    }

    pub fn http2(&self, name: &str) -> io::Result<Http2> {
        let mut config = self.config.clone();
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        http2::block_on(async {
            let socket = tokio::net::TcpStream::connect(("127.0.0.1", self.port)).await?;
            let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
            let stream = connector.connect(name.to_owned().try_into().unwrap(), socket).await?;
            assert_eq!(stream.get_ref().1.alpn_protocol(), Some(&b"h2"[..]));
            Http2::over(stream, format!("https://{name}")).await
        })
    }
}

pub fn certificate_of(connection: &Connection<Stream>) -> Vec<u8> {
    connection.0.get_ref().conn.peer_certificates().unwrap()[0].to_vec()
}

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new() -> Self {
        let mut own = CertificateParams::default();
        own.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        own.distinguished_name.push(DnType::CommonName, "Test Authority");
        Self(CertifiedIssuer::self_signed(own, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// Writes `FILE.pem` and `FILE.key`, and returns the certificate. It lasts for 90 days, of which
    /// `days_left` are left.
    pub fn issue(&self, project: &Project, file: &str, names: &[&str], days_left: i32) -> Vec<u8> {
        const DAY: Duration = Duration::from_hours(24);
        let mut own =
            CertificateParams::new(names.iter().map(ToString::to_string).collect::<Vec<_>>())
                .unwrap();
        let start = SystemTime::now() - DAY * u32::try_from(90 - days_left).unwrap();
        (own.not_before, own.not_after) = (start.into(), (start + DAY * 90).into());
        let key = KeyPair::generate().unwrap();
        let certificate = own.signed_by(&key, &self.0).unwrap();
        project.write(&format!("{file}.key"), &key.serialize_pem());
        project.write(&format!("{file}.pem"), &certificate.pem());
        certificate.der().to_vec()
    }
}
