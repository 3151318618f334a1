// A Node.js echo server and a client that checks it: echo.js server|client ADDRESS PORT.
const assert = require('node:assert');
const crypto = require('node:crypto');
const net = require('node:net');

const [role, host, port] = process.argv.slice(2);
const sizes = [...Array(1000).fill([1, 64, 1000, 4097]).flat(), 1 << 20, 1 << 20];

async function client() {
  const socket = net.connect({ host, port, noDelay: true });
  const chunks = socket[Symbol.asyncIterator]();
  for (const size of sizes) {
    const message = crypto.randomBytes(size);
    socket.write(message);
    for (let offset = 0; offset < size; ) {
      const { value } = await chunks.next();
      assert(value.equals(message.subarray(offset, (offset += value.length))));
    }
  }
  socket.end();
  assert((await chunks.next()).done);
  console.log('verified');
}

if (role === 'server') {
  net.createServer({ noDelay: true }, (socket) => socket.pipe(socket)).listen(port, host);
} else {
  client();
}
