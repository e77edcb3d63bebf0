// Logs in with Node's drivers. Each leaves its name on the server, where tests/clients looks for it.
//
//   login-node TYPE URL
const [type, url] = process.argv.slice(2);
const load = async (name) => {
  const module = await import(name);
  return module.default ?? module;
};
const insert = (name) => `insert into visits values ('${name}')`;

const logins = {
  async postgres() {
    await new (await load("pg")).Pool({ connectionString: url }).query(insert("pg"));
    await (await load("postgres"))(url).unsafe(insert("postgres.js"));
  },
  async mysql() {
    await (await load("mysql2/promise")).createPool(url).query(insert("mysql2"));
    const connection = await (await load("mariadb")).createConnection(url.replace("mysql:", "mariadb:"));
    await connection.query(insert("mariadb-node"));
  },
  async redis() {
    await new (await load("ioredis"))(url).sadd("visits", "ioredis");
    await (await (await load("redis")).createClient({ url }).connect()).sAdd("visits", "node-redis");
  },
  async mongodb() {
    await new (await load("mongodb")).MongoClient(url).db().collection("visits").insertOne({ _id: "mongo-node" });
  },
  async rabbitmq() {
    await (await (await (await load("amqplib")).connect(url)).createChannel()).assertQueue("amqplib");
  },
  async kafka() {
    const producer = new (await load("kafkajs")).Kafka({ brokers: [new URL(url).host] }).producer();
    await producer.connect();
    await producer.send({ topic: process.env.TOPIC, messages: [{ value: "kafkajs" }] });
  },
  async mailpit() {
    const mail = { from: "a@example.com", to: "b@example.com", subject: "nodemailer" };
    await (await load("nodemailer")).createTransport(url.replace("//", "//user:password@")).sendMail(mail);
  },
};

await logins[type]();
process.exit();
