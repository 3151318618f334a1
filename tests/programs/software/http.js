// Keep-alive HTTP in Node.js: http.js server|cluster|client ADDRESS PORT [ROUNDS CONNECTIONS].
const assert = require('node:assert');
const cluster = require('node:cluster');
const http = require('node:http');

const [role, host, port, rounds, connections] = process.argv.slice(2);

function post(agent, body) {
  return new Promise((resolve, reject) => {
    const request = http.request({ host, port, agent, method: 'POST' }, (response) => {
      let reply = '';
      response.on('data', (part) => (reply += part)).on('end', () => resolve(reply));
    });
    request.on('error', reject).end(body);
  });
}

async function converse(name) {
  const agent = new http.Agent({ keepAlive: true, maxSockets: 1 });
  for (let round = 0; round < rounds; round++) {
    const body = `${name}:${round};`.repeat(20);
    assert.equal(await post(agent, body), body);
  }
  agent.destroy();
}

async function client() {
  const start = performance.now();
  await Promise.all(Array.from({ length: connections }, (_, name) => converse(name)));
  console.log(`verified ${(connections * rounds * 1000) / (performance.now() - start)} a second`);
}

function echo(request, response) {
  let body = '';
  request.on('data', (part) => (body += part)).on('end', () => response.end(body));
}

if (role === 'client') {
  client();
} else if (role === 'cluster' && cluster.isPrimary) {
  // The primary accepts each connection, and passes it to a worker with SCM_RIGHTS.
  cluster.fork();
  cluster.fork();
} else {
  http.createServer({ keepAliveTimeout: 0 }, echo).listen(port, host);
}
