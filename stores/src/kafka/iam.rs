//! Tokens for Amazon MSK's IAM access control: a URL signed with Signature Version 4, which nobody requests.

use base64::Engine;
use hmac::{Hmac, KeyInit, Mac};
use object_store::aws::AwsCredentialProvider;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rdkafka::client::OAuthToken;
use sha2::{Digest, Sha256};

use crate::block_on;
use crate::store::without_secrets;

const SERVICE: &str = "kafka-cluster";
const LIFETIME_SECONDS: i64 = 900;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(super) struct Signer {
    region: String,
    credentials: AwsCredentialProvider,
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn sign(key: Vec<u8>, text: &str) -> Vec<u8> {
    let mac = Hmac::<Sha256>::new_from_slice(&key).expect("a key may have any length");
    mac.chain_update(text).finalize().into_bytes().to_vec()
}

impl Signer {
    /// The region is the one in a broker's name, or else the environment's.
    pub fn new(brokers: &str) -> Result<Signer, String> {
        let in_name =
            brokers.split_once(".amazonaws.com").and_then(|(host, _)| host.rsplit('.').next()).map(String::from);
        let region = in_name.or_else(crate::aws_region);
        let region = region.ok_or("the brokers' names have no region, and AWS_REGION is not set")?;
        Ok(Signer { credentials: crate::aws_credentials(&region)?, region })
    }

    pub fn token(&self) -> Result<OAuthToken, String> {
        let credential =
            block_on(self.credentials.get_credential()).map_err(|error| without_secrets(error.to_string()))?;
        let now = chrono::Utc::now();
        let (day, time) = (now.format("%Y%m%d").to_string(), now.format("%Y%m%dT%H%M%SZ").to_string());
        let (host, scope) =
            (format!("kafka.{}.amazonaws.com", self.region), [&day, &self.region, SERVICE, "aws4_request"]);
        let parameters = [
            ("Action", Some(format!("{SERVICE}:Connect"))),
            ("X-Amz-Algorithm", Some("AWS4-HMAC-SHA256".into())),
            ("X-Amz-Credential", Some(format!("{}/{}", credential.key_id, scope.join("/")))),
            ("X-Amz-Date", Some(time.clone())),
            ("X-Amz-Expires", Some(LIFETIME_SECONDS.to_string())),
            ("X-Amz-Security-Token", credential.token.clone()),
            ("X-Amz-SignedHeaders", Some("host".into())),
        ];
        let pairs = parameters
            .iter()
            .filter_map(|(name, value)| Some(format!("{name}={}", utf8_percent_encode(value.as_ref()?, RESERVED))));
        let query = pairs.collect::<Vec<_>>().join("&");
        let request = format!("GET\n/\n{query}\nhost:{host}\n\nhost\n{}", hex(&Sha256::digest("")));
        let signed = format!("AWS4-HMAC-SHA256\n{time}\n{}\n{}", scope.join("/"), hex(&Sha256::digest(request)));
        let signature =
            hex(&scope.into_iter().chain([&*signed]).fold(format!("AWS4{}", credential.secret_key).into_bytes(), sign));
        let url = format!("https://{host}/?{query}&X-Amz-Signature={signature}&User-Agent=foldline");
        Ok(OAuthToken {
            token: base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(url),
            principal_name: "foldline".into(),
            lifetime_ms: (now.timestamp() + LIFETIME_SECONDS) * 1000,
        })
    }
}
