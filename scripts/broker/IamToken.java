import static java.nio.charset.StandardCharsets.UTF_8;

import java.net.URI;
import java.net.URLDecoder;
import java.net.URLEncoder;
import java.security.GeneralSecurityException;
import java.security.MessageDigest;
import java.time.OffsetDateTime;
import java.time.format.DateTimeFormatter;
import java.util.Base64;
import java.util.HexFormat;
import java.util.Set;
import java.util.SortedMap;
import java.util.TreeMap;
import java.util.stream.Collectors;
import javax.crypto.Mac;
import javax.crypto.spec.SecretKeySpec;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerToken;

/** An Amazon MSK IAM token: a URL presigned with Signature Version 4, in base64url. The URL is never requested. */
record IamToken(String value, String principalName, Long startTimeMs, long lifetimeMs) implements OAuthBearerToken {
    private static final String ACCESS_KEY = "foldline";
    private static final String SECRET_KEY = "foldline-dummy";
    private static final String ALGORITHM = "AWS4-HMAC-SHA256";
    private static final DateTimeFormatter STAMP = DateTimeFormatter.ofPattern("yyyyMMdd'T'HHmmssX");
    private static final long CLOCK_SKEW_MS = 300_000;

    /** Throws unless the token is current and signed with the dummy keys. */
    static IamToken verify(String value) throws GeneralSecurityException {
        URI url = URI.create(new String(Base64.getUrlDecoder().decode(value), UTF_8));
        SortedMap<String, String> query = parameters(url);
        String signature = query.remove("X-Amz-Signature");
        require(query.remove("User-Agent") != null, "no User-Agent");
        require("kafka-cluster:Connect".equals(query.get("Action")), "wrong Action");
        require(ALGORITHM.equals(query.get("X-Amz-Algorithm")), "wrong X-Amz-Algorithm");
        require("host".equals(query.get("X-Amz-SignedHeaders")), "wrong X-Amz-SignedHeaders");

        String[] host = url.getHost().split("\\.", 3);
        require(host.length == 3 && host[0].equals("kafka") && host[2].equals("amazonaws.com"), "wrong host");
        require("https".equals(url.getScheme()) && "/".equals(url.getRawPath()), "wrong scheme or path");

        String stamp = query.getOrDefault("X-Amz-Date", "");
        long start = OffsetDateTime.parse(stamp, STAMP).toInstant().toEpochMilli();
        long end = start + 1000 * Long.parseLong(query.get("X-Amz-Expires"));
        long now = System.currentTimeMillis();
        require(start - CLOCK_SKEW_MS <= now && now < end, "expired or not yet valid");

        String scope = stamp.substring(0, 8) + "/" + host[1] + "/kafka-cluster/aws4_request";
        require((ACCESS_KEY + "/" + scope).equals(query.get("X-Amz-Credential")), "wrong X-Amz-Credential");
        require(sign(url.getHost(), query, stamp, scope).equals(signature), "wrong X-Amz-Signature");
        return new IamToken(value, ACCESS_KEY, start, end);
    }

    @Override
    public Set<String> scope() {
        return Set.of();
    }

    private static SortedMap<String, String> parameters(URI url) {
        var query = new TreeMap<String, String>();
        for (String pair : url.getRawQuery().split("&")) {
            String[] sides = pair.split("=", 2);
            require(query.put(sides[0], URLDecoder.decode(sides[1], UTF_8)) == null, "a repeated parameter");
        }
        return query;
    }

    private static String sign(String host, SortedMap<String, String> query, String stamp, String scope)
            throws GeneralSecurityException {
        String canonical = query.entrySet().stream()
                .map(pair -> pair.getKey() + "=" + escape(pair.getValue()))
                .collect(Collectors.joining("&"));
        String request = String.join("\n", "GET", "/", canonical, "host:" + host, "", "host", sha256(""));
        byte[] key = ("AWS4" + SECRET_KEY).getBytes(UTF_8);
        for (String part : scope.split("/")) {
            key = hmac(key, part);
        }
        return HexFormat.of().formatHex(hmac(key, String.join("\n", ALGORITHM, stamp, scope, sha256(request))));
    }

    private static String escape(String text) {
        return URLEncoder.encode(text, UTF_8).replace("+", "%20").replace("*", "%2A").replace("%7E", "~");
    }

    private static String sha256(String text) throws GeneralSecurityException {
        return HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(text.getBytes(UTF_8)));
    }

    private static byte[] hmac(byte[] key, String text) throws GeneralSecurityException {
        Mac mac = Mac.getInstance("HmacSHA256");
        mac.init(new SecretKeySpec(key, "HmacSHA256"));
        return mac.doFinal(text.getBytes(UTF_8));
    }

    private static void require(boolean holds, String mistake) {
        if (!holds) {
            throw new IllegalArgumentException(mistake);
        }
    }
}
