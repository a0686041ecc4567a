import ca.uhn.hl7v2.DefaultHapiContext;
import ca.uhn.hl7v2.HapiContext;
import ca.uhn.hl7v2.app.Connection;
import ca.uhn.hl7v2.util.Terser;
import java.io.BufferedReader;
import java.io.FileInputStream;
import java.io.InputStreamReader;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import javax.net.ssl.KeyManagerFactory;
import javax.net.ssl.SSLContext;
import javax.net.ssl.TrustManagerFactory;

/** Sends each line of its input, with tabs between segments, and prints the code that acknowledges it. */
public class Sender {
    public static void main(String[] arguments) throws Exception {
        char[] password = "secret".toCharArray();
        KeyStore own = KeyStore.getInstance("PKCS12"), trusted = KeyStore.getInstance("PKCS12");
        own.load(new FileInputStream("sender.p12"), password);
        trusted.load(null, null);
        trusted.setCertificateEntry(
            "ca", CertificateFactory.getInstance("X.509").generateCertificate(new FileInputStream("ca.crt")));
        KeyManagerFactory keys = KeyManagerFactory.getInstance("PKIX");
        keys.init(own, password);
        TrustManagerFactory trust = TrustManagerFactory.getInstance("PKIX");
        trust.init(trusted);
        SSLContext tls = SSLContext.getInstance("TLS");
        tls.init(keys.getKeyManagers(), trust.getTrustManagers(), null);
        SSLContext.setDefault(tls);

        HapiContext hapi = new DefaultHapiContext();
        Connection connection = hapi.newClient("127.0.0.1", Integer.parseInt(arguments[0]), true);
        connection.getInitiator().setTimeoutMillis(120_000);
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            var message = hapi.getPipeParser().parse(line.replace('\t', '\r'));
            System.out.println(new Terser(connection.getInitiator().sendAndReceive(message)).get("MSA-1"));
        }
    }
}
