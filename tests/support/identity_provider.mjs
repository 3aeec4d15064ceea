// A real OpenID provider on loopback. Its own sign-in page takes any password, and a login such as
// "pat+finance+staff" is a person in the groups that follow the name. It prints its address.
import { generateKeyPairSync } from "node:crypto";
import { createServer } from "node:http";
import { pathToFileURL } from "node:url";

const [library, secret, returnsTo] = process.argv.slice(2);
const { default: Provider } = await import(pathToFileURL(library));
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });

const server = createServer().listen(0, "127.0.0.1", () => {
  const issuer = `http://127.0.0.1:${server.address().port}`;
  const provider = new Provider(issuer, {
    clients: [{ client_id: "tallygate", client_secret: secret, redirect_uris: [returnsTo] }],
    claims: { email: ["email"], profile: ["groups"] },
    cookies: { keys: [secret] },
    jwks: { keys: [privateKey.export({ format: "jwk" })] },
    pkce: { required: () => true },
    findAccount: (_, login) => {
      const [name, ...groups] = login.split("+");
      return { accountId: login, claims: () => ({ sub: login, email: `${name}@example.com`, groups }) };
    },
  });
  server.on("request", provider.callback());
  console.log(`Issuer: ${issuer}`);
});
