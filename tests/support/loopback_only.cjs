// Loaded with `node --require` while recording, so that no package can reach another machine.
const net = require('node:net')

const connect = net.Socket.prototype.connect
net.Socket.prototype.connect = function (...given) {
  const [options] = Array.isArray(given[0]) ? given[0] : given
  if (options.host !== '127.0.0.1') throw new Error(`A recording may not reach ${options.host}`)
  return connect.apply(this, given)
}
