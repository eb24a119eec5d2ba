import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;

/** Posts each body in turn with a default client, which offers to upgrade to HTTP/2: Chat URL KEY BODY... */
class Chat {
    public static void main(String[] arguments) throws Exception {
        var client = HttpClient.newHttpClient();
        for (int index = 2; index < arguments.length; index++) {
            var request = HttpRequest.newBuilder(URI.create(arguments[0]))
                .header("Authorization", "Bearer " + arguments[1])
                .header("Content-Type", "application/json")
                .POST(HttpRequest.BodyPublishers.ofString(arguments[index]))
                .build();
            System.out.write(client.send(request, HttpResponse.BodyHandlers.ofByteArray()).body());
            System.out.println();
        }
    }
}
